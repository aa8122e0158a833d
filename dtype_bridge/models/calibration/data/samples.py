"""Chooses records from all over the data, and makes the model's inputs of them.

A record is one item of the data: a text, a chat, tokens, or media, which are images and recordings.
A window is a run of tokens that is short enough for one call of the model. A sample is the model's
arguments for one call. `spread(items, n)` picks up to n evenly spaced items.
"""

import functools
import heapq
import inspect
import random
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import tree_map_only
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import evaluating
from dtype_bridge.models.calibration.data.chats import Message, RenderedChat, Template, texts_of
from dtype_bridge.models.calibration.data.files import records_of
from dtype_bridge.models.calibration.data.media import Media, read_audio, read_image
from dtype_bridge.models.calibration.data.processors import Processors
from dtype_bridge.models.calibration.data.records import DataRecord, Turn, record_of
from dtype_bridge.models.calibration.data.windows import Window, WindowCutter, cut_tokens, spread
from dtype_bridge.models.plans.disk_names import unwrapped
from dtype_bridge.plumbing.json_files import PathLike

_SAMPLES, _LENGTH = 128, 512
_FEW_TOKENS = 2048  # With fewer, a range is likely to miss values that the model makes in use.
_FROM_A_STREAM = 100  # The records that are read for each sample, since a stream may never end.
_SECONDS = 30  # Of audio in one sample, which is all that Whisper hears at once.
_GENERATED_TOKENS = 128
_QUESTIONS = {"image": "Describe this image.", "audio": "Transcribe this recording."}
Sample = dict[str, Any]  # A model's keyword arguments.
_ONLY_ARGUMENT = ""  # The key in a Sample of a tensor that is passed by position, as model(x).


class CalibrationData(NamedTuple):
    given: PathLike | Iterable[Any]
    samples: int | None = None  # The most that are taken.
    length: int | None = None  # The most tokens in a window.
    processor: Any = None


def refuse_without_data(**options: object) -> None:
    """Raises if any of these options, which need calibration data, is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ArgumentError(f"{name} needs data to calibrate on: calibration= (--calibrate).")


def _check_counts(data: CalibrationData) -> None:
    """Raises if `samples` or `length` is set, and is no positive integer."""
    for name, value in ("samples", data.samples), ("length", data.length):
        is_positive_integer = type(value) is int and value >= 1
        if value is not None and not is_positive_integer:
            raise ArgumentError(f"{name} is a whole number from 1 up, not {value!r}.")


def _reading_order(total: int, count: int) -> list[int]:
    """Returns each index below `total` once: `count` evenly spaced ones, then the rest shuffled."""
    indices = range(total)
    shuffled = random.Random(0).sample(indices, total)
    return list(dict.fromkeys([*spread(indices, count), *shuffled]))


def _chosen_records(data: CalibrationData) -> list[DataRecord]:
    """Returns records from all over the data. A blank one is replaced by another.

    They keep the data's order. Warns of the fields that are not used. Raises if all records are
    blank, or if `samples` or `length` is no positive integer.
    """
    _check_counts(data)
    count = data.samples or _SAMPLES
    # Each raw record, with the folder where its relative paths start.
    located = records_of(data.given, most_from_a_stream=_FROM_A_STREAM * count)
    records = {}  # By their index in the data.
    unused: dict[str, None] = {}  # An ordered set of the fields that calibration does not read.
    for index in _reading_order(len(located), count):
        raw_record, folder = located[index]
        record = record_of(raw_record, folder)
        unused |= dict.fromkeys(record.unused)
        if not record.is_blank:
            records[index] = record
        if len(records) == count:
            break
    unused_names = ", ".join(unused)
    if not records:
        cause = ""
        if unused:
            cause = f" Its records have {unused_names}, but no messages, text, prompt or input_ids."
        raise ArgumentError(f"The calibration data holds no text, images or audio.{cause}")
    if unused:
        warnings.warn(
            f"Calibration leaves out these fields of the records: {unused_names}.", stacklevel=2
        )
    return [records[index] for index in sorted(records)]


def prompts_in(data: CalibrationData) -> list[str]:
    """Returns the prompts for a diffusers pipeline. A text has one on each line."""
    lines = [line for record in _chosen_records(data) for line in record.text.splitlines()]
    prompts = spread([line for line in lines if line.strip()], data.samples or _SAMPLES)
    if not prompts:
        raise ArgumentError("A pipeline is calibrated on prompts, and the data has none.")
    return prompts


def _texts_of_turns(record: DataRecord) -> list[str]:
    return [text for turn in record.turns for text in texts_of(turn)]


def _as_chat(record: DataRecord, kind: str) -> DataRecord:
    """Returns a chat in which the user asks about the record's media, and its text answers."""
    turns = [Turn("user", [*record.media, _QUESTIONS[kind]], {})]
    if record.text:
        turns.append(Turn("assistant", [record.text], {}))
    return DataRecord(turns=turns)


class _SampleMaker:
    """Makes the model's inputs of records. `with_weights` gives a model that can generate."""

    def __init__(self, model: Any, data: CalibrationData, with_weights: Callable[[], Any]) -> None:
        """Finds what the model takes, and how long a window of tokens may be.

        `model` may be on the meta device. `with_weights` loads it, and is called at most once: when
        an encoder-decoder has to generate its decoder's tokens.
        """
        self._model = model
        self._with_weights = functools.cache(with_weights)
        self._processors = Processors(model, data.processor)
        self._is_transformers = hf.is_transformers_model(unwrapped(model))
        self._has_decoder = self._is_transformers and model.config.is_encoder_decoder
        self._takes_text = "input_ids" in inspect.signature(unwrapped(model).forward).parameters
        self._count = data.samples or _SAMPLES  # The most samples.
        self._length = data.length or _LENGTH  # The most tokens in a window.
        # A window must not be longer than the model has positions for.
        text_config = model.config.get_text_config() if self._is_transformers else None
        for field in "max_position_embeddings", "max_target_positions":
            if positions := getattr(text_config, field, None):
                self._length = min(self._length, positions - 2)  # RoBERTa keeps two for itself.
        # An ordered set of what the chat template has left out so far, such as "tools".
        self.left_out: dict[str, None] = {}

    @functools.cached_property
    def _cutter(self) -> WindowCutter:
        return WindowCutter(self._processors.tokenizer, self._length, self._count)

    def _rendered(self, template: Template, record: DataRecord) -> RenderedChat:
        """Returns the chat in the template's form, and notes what the template left out."""
        chat = template.rendered(record)
        self.left_out |= dict.fromkeys(chat.left_out)
        return chat

    def windows(self, record: DataRecord) -> list[Window]:
        """Returns the windows of tokens of a record that has no images or audio.

        Raises if the model takes no text, or if it has no template for a chat.
        """
        if self._is_transformers and not self._takes_text:
            raise ArgumentError(
                f"The model takes {self._model.main_input_name} and no text. Give it images "
                "or audio."
            )
        if record.token_rows:
            return [window for row in record.token_rows for window in cut_tokens(row, self._length)]
        if not record.turns:
            return self._cutter.of_text(record.text)
        if (template := self._processors.text_template) is not None:
            return self._cutter.of_chat(self._rendered(template, record).text)
        if not record.is_instruction:
            raise ArgumentError("The data has chats, and the model has no chat template.")
        # The turns were made from fields such as "prompt" and "response", so plain text will do.
        return self._cutter.of_text("\n".join(_texts_of_turns(record)))

    def of_window(self, window: Window) -> Sample:
        """Returns the model's inputs for a window. Raises for a token outside its vocabulary."""
        tokens = torch.tensor([window], device="cpu")
        if not self._is_transformers:
            # If its forward has no input_ids, the tokens are passed by position, as model(tokens).
            key = "input_ids" if self._takes_text else _ONLY_ARGUMENT
            return {key: tokens}
        vocabulary_size = self._model.get_input_embeddings().num_embeddings
        if tokens.min() < 0 or tokens.max() >= vocabulary_size:
            raise ArgumentError(
                f"The calibration data has tokens outside the model's {vocabulary_size}."
            )
        sample = {"input_ids": tokens}
        return sample | {"decoder_input_ids": tokens} if self._has_decoder else sample

    def _decoded(self, media: Media) -> Any:
        """Returns the decoded image, or the waveform at the model's sampling rate."""
        preprocessor = self._processors.part_for(media.kind)
        if media.kind == "image":
            return read_image(media)
        return read_audio(media, preprocessor.sampling_rate)

    def _without_template(self, record: DataRecord, kind: str) -> Sample:
        """Returns the model's inputs where the processor has no chat template.

        The prompt is one placeholder token for each image or recording, and then the record's text.
        """
        processor = self._processors.processor
        text = "\n".join([record.text, *_texts_of_turns(record)]).strip() or _QUESTIONS[kind]
        placeholders = getattr(processor, f"{kind}_token", "") * len(record.all_media)
        argument = "images" if kind == "image" else "audio"
        inputs = {argument: [self._decoded(media) for media in record.all_media]}
        return dict(processor(text=[placeholders + text], return_tensors="pt", **inputs))

    def _decode_media_in(self, messages: list[Message]) -> None:
        """Replaces each unread Media in the messages with its image or waveform."""
        for message in messages:
            for part in message["content"]:
                part_type = part["type"]
                if part_type != "text":  # The part holds its Media under its type's name.
                    part[part_type] = self._decoded(part[part_type])

    def _sample_of_text_and_media(self, record: DataRecord) -> Sample:
        """Returns the inputs of a model that takes text with its images or audio.

        A record that is no chat is made into one, in which the user asks about its media. The
        processor's chat template then gives the tokens and the media's features together.
        """
        processor = self._processors.processor
        kind = record.all_media[0].kind
        self._processors.part_for(kind)  # Raises if the model takes no such media.
        if getattr(processor, "chat_template", None) is None:
            return self._without_template(record, kind)
        if not record.turns:
            record = _as_chat(record, kind)
        messages = self._rendered(Template(processor), record).messages
        self._decode_media_in(messages)
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processor.apply_chat_template(messages, **options, **record.template_options))

    def _samples_of_media(self, media: Media) -> list[Sample]:
        """Returns the inputs of a model that takes no text.

        That is one sample for an image, and one for each chosen 30 seconds of a recording.
        """
        preprocessor = self._processors.part_for(media.kind)
        decoded = self._decoded(media)
        if media.kind == "audio":
            stretch_length = _SECONDS * preprocessor.sampling_rate
            starts = spread(range(0, len(decoded), stretch_length), self._count)
            options = {"sampling_rate": preprocessor.sampling_rate, "return_tensors": "pt"}
            return [
                dict(preprocessor(decoded[start : start + stretch_length], **options))
                for start in starts
            ]
        if hasattr(preprocessor, "preprocess"):  # An image processor of transformers'.
            return [dict(preprocessor(decoded, return_tensors="pt"))]
        # Anything else is a transform of torchvision's or timm's.
        return [{_ONLY_ARGUMENT: preprocessor(decoded)[None]}]  # It gets a batch axis.

    def _decoder_tokens(self, sample: Sample, transcript: str) -> Tensor:
        """Returns the decoder_input_ids for a sample of an encoder-decoder model.

        They are the tokens of `transcript`, which may also be a caption. If that is "", the model's
        weights are loaded, and it generates the tokens greedily from the sample.
        """
        if transcript:
            tokens = self._processors.tokenizer(transcript)["input_ids"]
            start_token = self._model.generation_config.decoder_start_token_id
            if start_token is not None and tokens[:1] != [start_token]:
                tokens = [start_token, *tokens]
            return torch.tensor([tokens[: self._length]], device="cpu")
        model = self._with_weights()
        inputs = for_model(sample, model, model.device)
        inputs.pop("use_cache", None)  # `for_model` turns the KV cache off, but generating uses it.
        with evaluating(model):
            generated = model.generate(
                **inputs,
                max_new_tokens=min(self._length // 2 + 1, _GENERATED_TOKENS),
                do_sample=False,
                num_beams=1,
                return_dict_in_generate=True,
            )
        # Going through a list gives a new, plain tensor on the CPU.
        return torch.tensor(generated["sequences"].tolist(), device="cpu")

    def of_media(self, record: DataRecord) -> list[Sample]:
        """Returns the model's inputs for a record that has images or audio.

        A model that takes text gets one sample, with all of the record. Any other gets one for each
        image or stretch of audio, and a chat raises. An encoder-decoder also gets
        decoder_input_ids.
        """
        if self._takes_text:
            samples = [self._sample_of_text_and_media(record)]
        elif record.turns:
            raise ArgumentError("The data has chats, and the model takes no text.")
        else:
            samples = [sample for media in record.media for sample in self._samples_of_media(media)]
        if self._has_decoder:
            # The text is a transcript only if it describes one sample, and the encoder has not
            # taken it.
            transcript = record.text if len(samples) == 1 and not self._takes_text else ""
            for sample in samples:
                sample["decoder_input_ids"] = self._decoder_tokens(sample, transcript)
        return samples


def token_count(samples: Iterable[Sample]) -> int:
    """Returns the number of input_ids. A sample that has none counts its decoder_input_ids."""
    rows = [sample.get("input_ids", sample.get("decoder_input_ids")) for sample in samples]
    return sum(row.numel() for row in rows if row is not None)


def _drawn(candidates: list[Window | Sample], count: int) -> list[Window | Sample]:
    """Returns up to `count` of the candidates in their order, drawn with a fixed seed.

    A window (a tuple) is drawn in proportion to its length, and a sample of media (a dict) counts
    as the longest window. The draw is random because evenly spaced picks could all land on, say,
    the first window of each record.
    """
    longest = max([len(each) for each in candidates if isinstance(each, tuple)], default=1)
    sizes = [len(each) if isinstance(each, tuple) else longest for each in candidates]
    generator = random.Random(0)
    # Each candidate gets an exponential random time whose rate is its size. Taking the shortest
    # times is then a weighted draw without replacement.
    waiting_times = [generator.expovariate(size) for size in sizes]
    drawn_indices = heapq.nsmallest(count, range(len(candidates)), key=waiting_times.__getitem__)
    return [candidates[index] for index in sorted(drawn_indices)]


def _candidates(maker: _SampleMaker, records: list[DataRecord]) -> list[Window | Sample]:
    """Returns each distinct window of the texts, and the samples of the records with media.

    A window is a tuple of tokens. A sample of media is a dict, and is ready for the model.
    """
    seen: set[Window] = set()  # What all chats begin with, such as a system prompt, counts once.
    candidates: list[Window | Sample] = []
    for record in records:
        if record.all_media:
            candidates += maker.of_media(record)
            continue
        for window in maker.windows(record):
            if window not in seen:
                seen.add(window)
                candidates.append(window)
    return candidates


def samples_for(
    model: nn.Module, data: CalibrationData, with_weights: Callable[[], Any] | None = None
) -> list[Sample]:
    """Returns the model's inputs, on the CPU. `with_weights` loads a model that is on meta.

    Warns if there are few tokens, or if the chat template leaves something out. Raises if the data
    gives no sample.
    """
    records = _chosen_records(data)
    maker = _SampleMaker(model, data, with_weights or (lambda: model))
    candidates = _candidates(maker, records)
    if maker.left_out:
        message = f"In calibration, the chat template leaves out: {', '.join(maker.left_out)}."
        warnings.warn(message, stacklevel=2)

    count = data.samples or _SAMPLES
    # One record's candidates are picked evenly. Those of several are drawn at random, by length.
    chosen = spread(candidates, count) if len(records) == 1 else _drawn(candidates, count)
    samples = [maker.of_window(each) if isinstance(each, tuple) else each for each in chosen]
    if not samples:
        raise ArgumentError("The calibration data holds no text, images or audio.")
    tokens = sum(len(each) for each in chosen if isinstance(each, tuple))
    has_media = any(record.all_media for record in records)
    if tokens < _FEW_TOKENS and not has_media:
        warnings.warn(
            f"Calibration has only {tokens} tokens, so static scales may clip and GPTQ gains "
            f"little. Give it {_FEW_TOKENS} at the least, and better ten times as many.",
            stacklevel=2,
        )
    return samples


def for_model(sample: Any, model: nn.Module, device: torch.device) -> Any:
    """Returns a sample as a batch: on the device, and with its floats in the model's dtype.

    The tensors are copies. A model that has a KV cache is told not to use it.
    """
    if not isinstance(sample, dict):  # A pipeline's prompt.
        return sample
    dtype = next(each.dtype for each in model.parameters() if each.is_floating_point())

    def moved(x: Tensor) -> Tensor:
        return x.to(device, dtype if x.is_floating_point() else None, copy=True)

    batch = tree_map_only(Tensor, moved, sample)
    config: Any = getattr(model, "config", None)
    if hasattr(config, "get_text_config") and hasattr(config.get_text_config(), "use_cache"):
        batch["use_cache"] = False
    return batch.get(_ONLY_ARGUMENT, batch)  # A bare tensor, if the model takes just that.
