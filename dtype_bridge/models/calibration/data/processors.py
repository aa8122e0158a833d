"""A model's tokenizer and processor, each loaded only if the data needs it."""

import contextlib
import functools
from typing import Any

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.calibration.data.chats import Template


def _knows_words(tokenizer: Any) -> bool:
    """Returns whether the tokenizer has a real vocabulary, beyond its added tokens.

    For a folder with no tokenizer files, transformers makes one that has at most one other token.
    """
    return len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) > 1


class Processors:
    """`given` is the user's tokenizer or processor. By default the model's folder has them."""

    def __init__(self, model: nn.Module, given: Any) -> None:
        self._given = given
        # The folder or hub name that the model was loaded from, or "" if it has none.
        self._origin = getattr(getattr(model, "config", None), "name_or_path", "")

    def _loaded(self, auto_class: str, what: str) -> Any:
        """Loads with one of transformers' Auto classes, or raises an error that names `what`."""
        if not self._origin:
            raise ArgumentError(
                f"The model came from no folder, so its {what} is unknown. Pass processor=."
            )
        loader = getattr(require("transformers", None), auto_class)
        try:
            return loader.from_pretrained(self._origin, trust_remote_code=False)
        except (OSError, ValueError, ImportError, TypeError) as error:
            raise ArgumentError(f"{self._origin} has no {what} that loads: {error}") from error

    @functools.cached_property
    def processor(self) -> Any:
        return self._loaded("AutoProcessor", "processor") if self._given is None else self._given

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The user's tokenizer, or else the model's. Raises if there is none that knows words."""
        if self._given is None:
            tokenizer = self._loaded("AutoTokenizer", "tokenizer")
        else:
            tokenizer = getattr(self._given, "tokenizer", self._given)
        if not hasattr(tokenizer, "get_vocab") or not _knows_words(tokenizer):
            owner = self._origin if self._given is None else "The processor"
            raise ArgumentError(f"{owner} has no tokenizer. Add it, or calibrate on tokens.")
        return tokenizer

    @functools.cached_property
    def text_template(self) -> Template | None:
        """The template for chats without media, or None if the model has none.

        A multimodal model may keep it in its processor.
        """
        if self.tokenizer.chat_template is not None:
            return Template(self.tokenizer)
        with contextlib.suppress(ArgumentError):  # The model may have no processor to load.
            if getattr(self.processor, "chat_template", None) is not None:
                return Template(self.processor)
        return None

    def part_for(self, kind: str) -> Any:
        """Returns the image processor for "image", or the feature extractor for "audio".

        Raises if the model's processor neither has one nor is one.
        """
        attribute = "image_processor" if kind == "image" else "feature_extractor"
        part = getattr(self.processor, attribute, self.processor)  # It may be that part itself.
        # Its attributes tell what it takes. What is for neither text nor audio is for images.
        is_for_text = hasattr(part, "get_vocab") or hasattr(part, "tokenizer")
        is_for_audio = hasattr(part, "sampling_rate")
        wants_audio = kind == "audio"
        if is_for_text or is_for_audio != wants_audio:
            raise ArgumentError(f"The data has {kind} files, and the model's processor takes none.")
        return part
