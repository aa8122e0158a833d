from dtype_bridge.cli.output import print_json, print_table, printable


def test_control_characters_are_escaped_and_other_text_is_kept():
    assert printable("\xe9 [b]\x1b\n") == "\xe9 [b]\\x1b\\n"


def test_a_row_is_one_line_however_long(capsys):
    long = "word " * 2000 + "end"
    print_table([("[red]", None, long)], ["a", "b", "c"])
    assert capsys.readouterr().out == f"a      b  c\n[red]  -  {long}\n"


def test_json_is_indented(capsys):
    print_json({"a": 1})
    assert capsys.readouterr().out == '{\n  "a": 1\n}\n'
