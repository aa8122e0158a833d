import base64
import sys
from pathlib import Path

import numpy
import pytest
import soundfile
import torch
from PIL import Image
from processors import picture, tone

import dtype_bridge as db
from dtype_bridge.dtypes.errors import MissingLibraryError
from dtype_bridge.models.calibration.data.media import Media, kind_of_file, read_audio, read_image


def test_a_files_kind_is_told_by_its_suffix_in_any_case():
    kinds = [kind_of_file(Path(name)) for name in ("a.JPG", "b.png.flac", "c.txt", "png")]
    assert kinds == ["image", "audio", None, None]


def test_an_image_is_read_from_any_form(tmp_path):
    file = tmp_path / "a.png"
    picture(0).save(file)
    url = f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"
    dicts = [{"bytes": file.read_bytes(), "path": "gone.png"}, {"bytes": None, "path": "a.png"}]
    for given in (
        "a.png",
        file,
        f"file://{file}",
        url,
        *dicts,
        {"url": url},
        picture(0).convert("RGBA"),
    ):
        assert numpy.array_equal(read_image(Media("image", given, tmp_path)), picture(0))
    for array in torch.ones(3, 4, 5), numpy.ones((4, 5)):
        assert read_image(Media("image", array)) is array


def test_an_image_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    picture(0).rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    assert numpy.array_equal(read_image(Media("image", tmp_path / "a.png")), picture(0))


class Decoder:
    get_all_samples = None

    def __getitem__(self, key):
        return {"array": [[0.5, 0.25, 0], [0, 0.25, 1]], "sampling_rate": 8000}[key]


def test_a_recording_is_mixed_to_mono_from_any_form(tmp_path):
    stereo = numpy.array(Decoder()["array"])
    soundfile.write(tmp_path / "a.wav", stereo.T, 8000, "FLOAT")
    decoded = {"array": stereo, "sampling_rate": 8000, "path": "gone.wav"}
    for given in (
        "a.wav",
        {"path": "a.wav"},
        decoded,
        Decoder(),
        stereo,
        torch.tensor(stereo).mean(0),
    ):
        mono = read_audio(Media("audio", given, tmp_path), int("8000"))
        assert (mono.dtype, mono.tolist()) == (numpy.float32, [0.25, 0.25, 0.5])


@pytest.mark.parametrize("rate", [6000, 22_000])
def test_a_recording_is_resampled(rate):
    mono = read_audio(
        Media("audio", {"array": tone(440, 0.5, rate), "sampling_rate": rate}), 16_000
    )
    assert numpy.abs(mono - tone(440, 0.5, 16_000))[1000:-1000].max() < 1e-3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("gone.png", "The image gone.png cannot be read"),
        (b"text", "The image b'text' cannot be read"),
        ("http://localhost/a.png", "fetches nothing"),
        ({"url": "https://localhost/a.png"}, "fetches nothing"),
    ],
)
def test_what_cannot_be_read_is_named(given, message):
    with pytest.raises(db.ArgumentError, match=message):
        read_image(Media("image", given))


def test_a_missing_decoder_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(MissingLibraryError, match="soundfile"):
        read_audio(Media("audio", "a.wav"), 8000)
