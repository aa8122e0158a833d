import base64
import io
import itertools
import json
import warnings

import numpy
import pytest
import soundfile
import torch
from networks import llama
from PIL import Image
from processors import PARTS_TEMPLATE, WORDS, llava, picture, tokenizer, tone, vit, whisper
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration.data.samples import CalibrationData, samples_for

pytestmark = pytest.mark.filterwarnings("ignore:Calibration has only")


TOOLS = [{"type": "function", "function": {"name": "f", "description": "w1 w2"}}]


CALL = {"type": "function", "function": {"name": "w3", "arguments": '{"color": "red"}'}}


WITH_TOOLS = (
    "{% for tool in tools or [] %}tool {{ tool.function.description }} {% endfor %}"
    "{% for m in messages %}{{ m.role + ' ' + m.content }} {% for call in m.tool_calls or [] %}"
    "{{ call.function.name }} {{ call.function.arguments.color }} {% endfor %}{% endfor %}"
)


ANSWERED = "<s> user red </s> <s> assistant blue </s>"


def as_text(tokens):
    return " ".join(WORDS[token] for token in tokens.flatten())


def texts(data, template=None, **options):
    processor = tokenizer() if template is None else tokenizer(template or None)
    samples = samples_for(llama(), CalibrationData(data, processor=processor, **options))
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


def test_a_folder_of_texts(tmp_path):
    (tmp_path / "a.txt").write_text("red")
    (tmp_path / "b.csv").write_text("text\r\ngreen\r\n")
    (tmp_path / ".hidden.txt").write_text("blue")
    (tmp_path / "c.pdf").write_text("blue")
    with pytest.warns(UserWarning, match="leaves out .*c.pdf"):
        assert texts(tmp_path) == ["<s> red", "<s> green"]


def encoded(image):
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()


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


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (vit, ["some text"], "takes pixel_values and no text"),
        (vit, [{"image": b"no image"}], "cannot be read"),
        (vit, ["missing.png"], "missing.png cannot be read"),
        (vit, [{"image": "https://localhost/a.png"}], "fetches nothing"),
        (vit, [tone(440, 1, 100)], "has audio files"),
        (whisper, [picture(0)], "has image files"),
        (llava, [[turn("user", [{"type": "image"}])]], "one more image than"),
        (lambda _: llama(), ["red"], "came from no folder.*processor="),
        (lambda _: llama(), [torch.ones(2, 4)], "as batches="),
    ],
)
def test_bad_data_is_named_and_changes_nothing(tmp_path, make, data, message):
    model = make(tmp_path)
    with pytest.raises(db.ArgumentError, match=message):
        models.convert(model, "int8_row", calibration=data)
    assert "Converted" not in repr(model)
