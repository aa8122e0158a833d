import base64
import functools
import io
import itertools
import json
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from processors import PARTS_TEMPLATE, WORDS, llava, picture, tokenizer, tone, vit, whisper
from small_runs import small_llama
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration.data.samples import (
    CalibrationData,
    for_model,
    prompts_in,
    refuse_without_data,
    samples_for,
    token_count,
)

pytestmark = pytest.mark.filterwarnings("ignore:Calibration has only")


TOOLS = [{"type": "function", "function": {"name": "f", "description": "w1 w2"}}]


CALL = {"type": "function", "function": {"name": "w3", "arguments": '{"color": "red"}'}}


WITH_TOOLS = (
    "{% for tool in tools or [] %}tool {{ tool.function.description }} {% endfor %}"
    "{% for m in messages %}{{ m.role + ' ' + m.content }} {% for call in m.tool_calls or [] %}"
    "{{ call.function.name }} {{ call.function.arguments.color }} {% endfor %}{% endfor %}"
)


ANSWERED = "<s> user red </s> <s> assistant blue </s>"


language_model = functools.cache(small_llama)


def as_text(tokens):
    return " ".join(WORDS[token] for token in tokens.flatten())


def texts(data, template=None, **options):
    processor = tokenizer() if template is None else tokenizer(template or None)
    samples = samples_for(language_model(), CalibrationData(data, processor=processor, **options))
    return [as_text(sample["input_ids"]) for sample in samples]


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.filterwarnings("error:.*leaves out")
@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        ({"prompt": "red", "response": "blue"}, None, ANSWERED),
        ({"question": "red", "answer": "blue", "context": None}, None, ANSWERED),
        (
            {"prompt": [turn("user", "red")], "completion": [turn("assistant", "blue")]},
            None,
            ANSWERED,
        ),
        ({"prompt": "red ", "completion": "blue"}, None, "<s> red blue"),
        ({"instruction": "red", "input": "green", "output": "blue"}, "", "<s> red green blue"),
        (
            {"instruction": "red", "input": "", "output": "blue", "system": "w0"},
            None,
            f"<s> system w0 </s> {ANSWERED}",
        ),
        (
            [turn("user", [{"type": "text", "text": "red"}]), turn("assistant", "blue")],
            None,
            ANSWERED,
        ),
        ([turn("user", "red"), turn("assistant", "blue")], PARTS_TEMPLATE, ANSWERED),
        ({"messages": [turn("user", "red")], "tools": TOOLS}, WITH_TOOLS, "tool w1 w2 user red"),
        (
            {"messages": [turn("user", "red")], "tools": json.dumps(TOOLS)},
            WITH_TOOLS,
            "tool w1 w2 user red",
        ),
        (
            [{"role": "assistant", "content": None, "tool_calls": [CALL]}],
            WITH_TOOLS,
            "assistant w3 red",
        ),
    ],
)
def test_every_part_of_a_record_reaches_the_model(record, template, expected):
    assert texts([record], template) == [expected]


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"text": "red", "title": "blue"}, "fields of the records: title"),
        ({"prompt": "red", "chosen": "blue", "rejected": "green"}, "records: rejected"),
        ({"messages": [turn("user", "red")], "tools": TOOLS}, "template leaves out: tools"),
        ([{"role": "assistant", "tool_calls": [CALL]}], "template leaves out: tool_calls"),
        ([turn("user", ["red", {"type": "video", "video": "a.mp4"}])], "parts of the type video"),
    ],
)
def test_a_part_that_does_not_is_named(record, named):
    with pytest.warns(UserWarning, match=named):
        texts([record])


def test_a_turn_that_the_template_passes_over_is_named():
    with pytest.warns(UserWarning, match="leaves out: text of the system"):
        texts([[turn("system", "green"), turn("user", "red")]], "{{ messages[-1].content }}")


def test_blank_records_use_up_no_sample():
    blanks = [{"text": ""}, None, {"text": None}, " \n", {"messages": [turn("user", "")]}, []]
    records = [each for number in range(8) for each in (*blanks, f"w{number}")]
    assert texts(records, samples=8) == [f"<s> w{number}" for number in range(8)]


def test_a_shared_system_prompt_counts_once():
    system = turn("system", " ".join(WORDS[12:52]))
    seen = texts(
        [[system, turn("user", f"w{number}")] for number in range(60, 68)], length=16, samples=11
    )
    words = [word for text in seen for word in text.split()]
    assert words.count("w0") == 1 and {f"w{number}" for number in range(60, 68)} <= set(words)


def test_long_chats_are_seen_beyond_their_beginnings():
    chats = [
        [turn("user", f"w{n} " * 12), turn("assistant", f"w{n + 40} " * 12)] for n in range(16)
    ]
    seen = texts(chats, length=16, samples=16)
    assert 4 <= sum("assistant" in text for text in seen) <= 12


def test_a_stream_may_be_endless_and_a_data_set_is_read_only_where_needed():
    class Rows:
        read = 0

        def __len__(self):
            return 80

        def __getitem__(self, index):
            self.read += 1
            return {"text": f"w{index}"}

    assert len(texts((f"w{number % 83}" for number in itertools.count()), samples=4)) == 4
    rows = Rows()
    assert texts(rows, samples=2) == ["<s> w0", "<s> w40"] and rows.read == 2


def encoded(image):
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()


@pytest.mark.slow
def test_images_go_through_the_models_processor_however_they_come(tmp_path):
    import transformers

    model = vit(tmp_path / "model")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")
    expected = processor(picture(0), return_tensors="pt")["pixel_values"]
    (tmp_path / "data/cats").mkdir(parents=True)
    file = tmp_path / "data/cats/ONE.PNG"
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    picture(0).rotate(90, expand=True).convert("RGBA").save(file, "png", exif=exif)
    in_a_data_set = {"image": {"bytes": encoded(picture(0)), "path": None}}
    for data in tmp_path / "data", file, [str(file)], [file], [picture(0)], [in_a_data_set]:
        (sample,) = samples_for(model, CalibrationData(data))
        assert torch.equal(sample["pixel_values"], expected)


def test_a_plain_model_takes_a_transform():
    def transform(image):
        return torch.from_numpy(numpy.array(image)).permute(2, 0, 1) / 255

    model = nn.Sequential(nn.Conv2d(3, 4, 3))
    models.convert(
        model, "int8_row", activations="int8", calibration=[picture(0)], processor=transform
    )
    assert any("input_scale" in name for name in model.state_dict())


def image_chats(folder):
    picture(0).save(folder / "a.png")
    url = f"data:image/png;base64,{base64.b64encode(encoded(picture(0))).decode()}"
    text = {"type": "text", "text": "red"}
    return [
        {"messages": [turn("user", [{"type": "image", "path": "a.png"}, text])]},
        {"messages": [turn("user", [{"type": "image_url", "image_url": {"url": url}}, text])]},
        {"messages": [turn("user", [{"type": "image"}, text])], "images": ["a.png"]},
        {"conversations": [{"from": "human", "value": "<image>\nred"}], "image": "a.png"},
        {"question": "red", "image": "a.png"},
    ]


@pytest.mark.slow
def test_a_chat_with_an_image_is_what_the_processor_makes_of_it(tmp_path):
    import transformers

    model = llava(tmp_path / "model")
    expected = transformers.AutoProcessor.from_pretrained(tmp_path / "model").apply_chat_template(
        [turn("user", [{"type": "image", "image": picture(0)}, {"type": "text", "text": "red"}])],
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, image_chats(tmp_path))))
    samples = samples_for(model, CalibrationData(tmp_path / "chats.jsonl"))
    torch.testing.assert_close(samples, [dict(expected)] * 5)


@pytest.mark.slow
def test_audio_is_mixed_resampled_and_cut_into_what_the_model_hears(tmp_path):
    import transformers

    model = whisper(tmp_path / "model")
    (tmp_path / "data").mkdir()
    stereo = numpy.stack([2 * tone(440, 1, 44_100), 0 * tone(440, 1, 44_100)], 1)
    soundfile.write(tmp_path / "data/short.flac", stereo * 0.999, 44_100)
    soundfile.write(tmp_path / "data/long.wav", tone(220, 40, 8000), 8000)
    rows = "file_name,transcription", "short.flac,red blue", "long.wav,green"
    (tmp_path / "data/metadata.csv").write_text("\n".join(rows))
    with warnings.catch_warnings(action="ignore"):
        short, *long = samples_for(model, CalibrationData(tmp_path / "data"))

    extractor = transformers.WhisperFeatureExtractor()
    expected = extractor(tone(440, 1, 16_000), sampling_rate=16_000, return_tensors="pt")
    difference = short["input_features"] - expected["input_features"]
    assert difference[..., 5:95].abs().max() < 0.05
    assert as_text(short["decoder_input_ids"]) == "<s> red blue"
    assert len(long) == 2  # Its transcript fits neither half, so the model makes its own.
    generated = model.generate(long[0]["input_features"], max_new_tokens=4)
    assert long[0]["decoder_input_ids"][0, 1:5].tolist() == generated[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (vit, ["some text"], "takes pixel_values and no text"),
        (vit, ["missing.png"], "missing.png cannot be read"),
        (vit, [tone(440, 1, 100)], "has audio files"),
        (whisper, [picture(0)], "has image files"),
        (lambda _: small_llama(), ["red"], "came from no folder.*processor="),
        (lambda _: small_llama(), [torch.ones(2, 4)], "as batches="),
    ],
)
def test_bad_data_is_named_and_changes_nothing(tmp_path, make, data, message):
    model = make(tmp_path)
    with pytest.raises(db.ArgumentError, match=message):
        models.convert(model, "int8_row", calibration=data)
    assert "Converted" not in repr(model)


def rows_of(data, model=None, **options):
    samples = samples_for(model or language_model(), CalibrationData(data, **options))
    return [sample["input_ids"][0].tolist() for sample in samples]


def test_an_option_that_needs_data_is_refused_without_any():
    refuse_without_data(smooth=False, samples=None)
    for value in True, 0, 5:
        with pytest.raises(db.ArgumentError, match="samples needs data to calibrate on"):
            refuse_without_data(smooth=False, samples=value)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[1]], {"samples": 0}, "samples is a whole number from 1 up, not 0"),
        ([[1]], {"length": -1}, "length is a whole"),
        ([[1]], {"length": 2.0}, "length is a whole"),
        ([[1]], {"samples": True}, "samples is a whole"),
        ([" "], {}, "holds no text, images or audio.$"),
        ([{"title": "a"}, {"id": 1}], {}, "Its records have title, id, but no messages"),
        ([[0, 96]], {}, "tokens outside the model's 96"),
        ([[0, 97]], {}, "tokens outside"),
        ([[-1, 95]], {}, "tokens outside"),
        ([[turn("user", "red")]], {"processor": tokenizer(None)}, "has no chat template"),
        ([[turn("user", "red")]], {"processor": tokenizer("{{ '' }}")}, "holds no text"),
    ],
)
def test_bad_data_and_options_are_named(data, options, message):
    with pytest.raises(db.ArgumentError, match=message):
        rows_of(data, **options)


def test_the_first_and_last_token_are_taken_in_windows_as_short_as_one():
    assert rows_of([[0, 95]], length=1) == [[0], [95]] and rows_of([[0, 95]], samples=1) == [
        [0, 95]
    ]


class TakesTokens(nn.Module):
    def forward(self, input_ids):
        return input_ids


def test_by_default_a_long_text_gives_128_windows_of_512_tokens_at_even_steps():
    rows = rows_of(torch.arange(512 * 256), TakesTokens())
    assert rows == [list(range(start, start + 512)) for start in range(0, 512 * 256, 1024)]


def test_100_records_of_a_stream_are_read_for_each_sample():
    assert rows_of(([n] for n in itertools.count()), TakesTokens(), samples=3) == [
        [0],
        [100],
        [200],
    ]


@pytest.mark.parametrize(("length", "expected"), [(None, 7), (8, 7), (5, 5)])
@pytest.mark.parametrize("field", ["max_position_embeddings", "max_target_positions"])
def test_a_window_is_two_shorter_than_the_models_positions(field, length, expected, monkeypatch):
    monkeypatch.setattr(language_model().config, field, 9, raising=False)
    assert len(rows_of([list(range(30))], length=length)[0]) == expected


def test_windows_are_drawn_by_their_size_and_keep_their_order():
    records = [list(range(start, start + 21)) for start in range(0, 21 * 100, 21)]
    rows = rows_of(records, TakesTokens(), samples=100, length=20)
    assert len(rows) == 100 and rows == sorted(rows) == rows_of(
        records, TakesTokens(), samples=100, length=20
    )
    assert 3 <= sum(len(row) == 1 for row in rows) <= 20


@pytest.mark.parametrize(("tokens", "warned"), [(2047, 1), (2048, 0), (2049, 0)])
def test_fewer_than_2048_tokens_get_a_warning(tokens, warned, recwarn):
    warnings.simplefilter("always")
    samples_for(TakesTokens(), CalibrationData(torch.arange(tokens)))
    assert [(str(each.message)[:32], each.filename) for each in recwarn] == warned * [
        ("Calibration has only 2047 tokens", __file__)
    ]


def test_a_plain_model_gets_the_bare_tokens_and_an_encoder_decoder_gets_them_twice(monkeypatch):
    table = nn.Embedding(9, 3)
    (sample,) = samples_for(table, CalibrationData([[3, 4]]))
    assert for_model(sample, table, "cpu").tolist() == [[3, 4]]
    monkeypatch.setattr(language_model().config, "is_encoder_decoder", True)
    (sample,) = samples_for(language_model(), CalibrationData([[3, 4]]))
    assert_close(sample, dict.fromkeys(["input_ids", "decoder_input_ids"], torch.tensor([[3, 4]])))


def test_a_batch_is_a_copy_with_the_models_dtype_and_no_cache():
    sample = {"x": torch.ones(3), "input_ids": torch.arange(3)}
    batch = for_model(sample, nn.Linear(3, 3).half(), "cpu")
    assert_close(batch, {"x": torch.ones(3).half(), "input_ids": torch.arange(3)})
    assert batch["input_ids"].data_ptr() != sample["input_ids"].data_ptr()
    assert for_model(sample, language_model(), "meta")["use_cache"] is False
    assert for_model("a prompt", None, "cpu") == "a prompt"


def test_tokens_are_counted_in_the_text_or_else_for_the_decoder():
    three, five = torch.ones(1, 3), torch.ones(1, 5)
    samples = [
        {"input_ids": three, "decoder_input_ids": five},
        {"decoder_input_ids": five},
        {"x": five},
    ]
    assert token_count(samples) == 8


def test_a_pipeline_gets_a_prompt_from_each_line():
    assert prompts_in(CalibrationData(["a\n \nb", "c\nd"])) == list("abcd")
    assert prompts_in(CalibrationData(["a\nb\nc\nd"], samples=2)) == ["a", "c"]
    with pytest.raises(db.ArgumentError, match="calibrated on prompts"):
        prompts_in(CalibrationData([[1, 2]]))


class Echo:
    """A processor that gives back what it is given. It hears three values a second."""

    image_token = "<image>"
    image_processor = SimpleNamespace()
    tokenizer = tokenizer()

    def __init__(self, chat_template=None):
        self.chat_template = chat_template
        self.feature_extractor = mock.Mock(["sampling_rate"], sampling_rate=3)
        self.feature_extractor.side_effect = lambda heard, **_: {"heard": torch.tensor(heard)}

    def __call__(self, return_tensors, **inputs):
        return inputs

    def apply_chat_template(self, messages, tokenize, return_dict=False, **options):
        if tokenize and return_dict:
            return {"messages": messages, **options}
        return f"{[part.get('text') for each in messages for part in each['content']]}{options}"


PIXELS = torch.ones(3, 2, 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("record", "text", "argument", "count"),
    [
        ({"images": [PIXELS] * 3}, "<image><image><image>Describe this image.", "images", 3),
        ({"image": PIXELS, "caption": "red"}, "<image>red", "images", 1),
        ({"image": PIXELS, "question": "a", "answer": "b"}, "<image>a\nb", "images", 1),
        (torch.ones(5), "Transcribe this recording.", "audio", 1),
    ],
)
def test_with_no_template_the_text_follows_a_token_for_each_image(record, text, argument, count):
    (sample,) = samples_for(TakesTokens(), CalibrationData([record], processor=Echo()))
    assert sample["text"] == [text] and len(sample[argument]) == count


@pytest.mark.parametrize("caption", ["", "red"])
def test_with_a_template_a_caption_answers_a_question_about_the_image(caption):
    data = CalibrationData([{"image": PIXELS, "caption": caption}], processor=Echo("any"))
    (sample,) = samples_for(TakesTokens(), data)
    question = [
        {"type": "image", "image": PIXELS},
        {"type": "text", "text": "Describe this image."},
    ]
    answer = [turn("assistant", [{"type": "text", "text": "red"}])] if caption else []
    assert sample == {"messages": [turn("user", question), *answer], "return_tensors": "pt"}


def test_a_recording_is_cut_into_stretches_of_30_seconds_from_all_over():
    data = CalibrationData([torch.arange(400.0)], samples=3, processor=Echo())
    stretches = [sample["heard"].tolist() for sample in samples_for(nn.Identity(), data)]
    assert stretches == [list(range(start, start + 90)) for start in (0, 90, 270)]


def test_a_chat_is_refused_for_a_model_that_takes_no_text():
    with pytest.raises(db.ArgumentError, match="has chats, and the model takes no text"):
        samples_for(nn.Identity(), CalibrationData([{"image": PIXELS, "question": "a"}]))


class Listener(transformers.PreTrainedModel):
    main_input_name = "input_features"

    def __init__(self, start=None):
        super().__init__(transformers.PretrainedConfig(is_encoder_decoder=True, use_cache=True))
        self.fc = nn.Linear(1, 1)
        self.generation_config = SimpleNamespace(decoder_start_token_id=start)
        self.generate = mock.Mock(return_value={"sequences": torch.tensor([[7, 8]])})


def decoder_tokens(model, records, with_weights=None, **options):
    samples = samples_for(
        model, CalibrationData(records, processor=Echo(), **options), with_weights
    )
    return [sample["decoder_input_ids"][0].tolist() for sample in samples]


@pytest.mark.parametrize(
    ("start", "length", "expected"),
    [(None, 9, [1, 9, 11]), (1, 9, [1, 9, 11]), (0, 9, [0, 1, 9, 11]), (5, 3, [5, 1, 9])],
)
def test_a_transcript_begins_with_the_decoders_start_token(start, length, expected):
    record = {"audio": torch.ones(90), "text": "red blue"}
    assert decoder_tokens(Listener(start), [record], length=length) == [expected]


@pytest.mark.parametrize(("length", "new_tokens"), [(11, 6), (14, 8), (None, 128)])
def test_with_no_transcript_that_fits_the_model_is_loaded_once_to_generate(length, new_tokens):
    loaded = Listener()
    load = mock.Mock(return_value=loaded)
    record = {"audio": torch.ones(91), "text": "red"}
    assert decoder_tokens(Listener(), [record], load, length=length) == [[7, 8]] * 2
    greedy = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    loaded.generate.assert_called_with(heard=1, max_new_tokens=new_tokens, **greedy)
    load.assert_called_once()


def test_a_model_of_images_takes_no_text_and_gets_what_its_processor_makes():
    with pytest.raises(db.ArgumentError, match="takes input_features and no text"):
        rows_of(["red"], Listener())
    processor = mock.Mock(["preprocess"], return_value={"pixel_values": 7})
    data = CalibrationData([{"image": PIXELS}], processor=processor)
    assert samples_for(nn.Identity(), data) == [{"pixel_values": 7}]
