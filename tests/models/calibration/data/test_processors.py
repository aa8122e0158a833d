from types import SimpleNamespace
from unittest import mock

import pytest
import transformers
from networks import Function
from torch import nn

import dtype_bridge as db
from dtype_bridge.models.calibration.data.processors import Processors


def from_folder(folder):
    return Processors(Function(None, config=SimpleNamespace(name_or_path=str(folder))), None)


def given(processor):
    return Processors(nn.Identity(), processor)


def words(count, chat_template=None):
    vocabulary = dict.fromkeys(["<s>", *range(count)])
    added = dict.fromkeys(["<s>", "<new>"])
    return SimpleNamespace(
        get_vocab=lambda: vocabulary, get_added_vocab=lambda: added, chat_template=chat_template
    )


def test_each_is_loaded_once_from_the_models_folder_and_runs_none_of_its_code(monkeypatch):
    for auto_class, name in ("AutoTokenizer", "tokenizer"), ("AutoProcessor", "processor"):
        load = mock.Mock(return_value=words(2))
        monkeypatch.setattr(getattr(transformers, auto_class), "from_pretrained", load)
        processors = from_folder("folder")
        assert getattr(processors, name) is getattr(processors, name) is load.return_value
        load.assert_called_once_with("folder", trust_remote_code=False)


@pytest.mark.parametrize("error", [OSError, ValueError, ImportError, TypeError])
def test_one_that_does_not_load_is_named_with_the_cause(error, monkeypatch):
    load = mock.Mock(side_effect=error("broken"))
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", load)
    with pytest.raises(db.ArgumentError, match="folder has no processor that loads: broken"):
        from_folder("folder").part_for("image")


def test_a_tokenizer_needs_two_words_of_its_own(monkeypatch):
    for count in 2, 3:
        own = words(count)
        assert given(own).tokenizer is given(SimpleNamespace(tokenizer=own)).tokenizer is own
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: words(0))
    for processors, message in [
        (given(words(1)), "The processor has no tokenizer"),
        (given(len), "The processor has no tokenizer"),
        (from_folder("folder"), "folder has no tokenizer"),
        (given(None), "came from no folder, so its tokenizer is unknown"),
    ]:
        with pytest.raises(db.ArgumentError, match=message):
            _ = processors.tokenizer


def test_the_template_for_text_is_the_tokenizers_or_else_the_processors(monkeypatch):
    processor = SimpleNamespace(tokenizer=words(2, "a"), chat_template="b")
    assert given(processor).text_template._owner is processor.tokenizer
    processor.tokenizer = words(2)
    assert given(processor).text_template._owner is processor
    assert given(words(2)).text_template is None
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: words(2))
    monkeypatch.setattr(
        transformers.AutoProcessor, "from_pretrained", mock.Mock(side_effect=OSError)
    )
    assert from_folder("folder").text_template is None


IMAGES, SOUNDS = SimpleNamespace(size=3), SimpleNamespace(sampling_rate=8)


def test_a_processor_gives_its_part_for_each_kind_or_is_that_part():
    both = given(SimpleNamespace(image_processor=IMAGES, feature_extractor=SOUNDS, tokenizer=None))
    assert both.part_for("image") is given(IMAGES).part_for("image") is IMAGES
    assert both.part_for("audio") is given(SOUNDS).part_for("audio") is SOUNDS


@pytest.mark.parametrize(
    ("processor", "kind"),
    [
        (IMAGES, "audio"),
        (SOUNDS, "image"),
        (words(2), "image"),
        (SimpleNamespace(tokenizer=1), "image"),
    ],
)
def test_media_that_the_processor_does_not_take_are_refused(processor, kind):
    with pytest.raises(
        db.ArgumentError, match=f"has {kind} files, and the model's processor takes none"
    ):
        given(processor).part_for(kind)
