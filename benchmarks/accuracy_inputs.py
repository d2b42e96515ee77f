"""Real inputs for `benchmarks.accuracy`: sentences as tokens, phonemes and speech, and photographs.

They need `pip install transformers piper-tts scikit-image`, but not torch. The speech is Piper's reading of the
sentences, and the photographs are those that scikit-image ships.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer
from scipy.signal import resample_poly
from skimage import data, transform
from transformers import AutoTokenizer, WhisperFeatureExtractor

from benchmarks.real_models import MODELS, download

Feed = dict[str, np.ndarray]

SENTENCES = (
    "The ferry leaves the harbour at a quarter past six, unless the fog is too thick for the pilot to see the buoys.",
    "Translate to German: my sister repairs old bicycles in a small workshop behind the railway station every weekend.",
    "Why does bread go stale faster in the fridge than on the kitchen table, and is there any way to prevent that?",
    "In 1987 the town had 4,312 inhabitants, two schools, one cinema and no traffic lights at all, says the register.",
    "Please send me the invoice by Friday! Our accountant goes on holiday next week, and nobody else can approve it.",
    "Summarize: heavy rain flooded the lower fields overnight, so the farmers moved their sheep up to the old quarry.",
    "A violin has four strings, tuned in fifths, and its body is usually carved from spruce and maple by hand.",
    "Honestly, I thought the film was far too long; the last forty minutes could have been cut without any loss.",
)
PHOTOGRAPHS = (
    "astronaut",
    "coffee",
    "chelsea",
    "rocket",
    "immunohistochemistry",
    "hubble_deep_field",
    "camera",
    "coins",
)
VOCODER_INPUT = "/Mul_7_output_0"
_SPEEDS = (1.0, 0.8, 1.25, 0.9, 1.5, 1.1, 0.7, 1.0)
_PHONEMES, _FRAMES = 64, 32


def tokens(tokenizer: str | Path, length: int, types: bool = False) -> Iterator[Feed]:
    """Each sentence, padded or cut to `length`."""
    encode = AutoTokenizer.from_pretrained(tokenizer)
    settings = {"padding": "max_length", "truncation": True, "return_tensors": "np", "return_token_type_ids": types}
    return (dict(encode(sentence, max_length=length, **settings)) for sentence in SENTENCES)


def prompts(folder: Path, length: int) -> Iterator[Feed]:
    """The first `length` tokens of each sentence, for a decoder that has no past yet."""
    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    empty = np.zeros((1, config["num_key_value_heads"], 0, head_size), np.float32)
    layers = range(config["num_hidden_layers"])
    past = {f"past_key_values.{layer}.{kind}": empty for layer in layers for kind in ("key", "value")}
    return (feed | past | {"position_ids": np.arange(length)[None]} for feed in tokens(folder, length))


def phonemes(length: int | None = _PHONEMES) -> Iterator[Feed]:
    """Piper's feeds for the start of each sentence, at several speeds and with the noise off."""
    repository, file = MODELS["piper"]
    numbers = json.loads(Path(hf_hub_download(repository, f"{file}.json")).read_text("utf-8"))["phoneme_id_map"]
    phonemizer = EspeakPhonemizer()
    for sentence, speed in zip(SENTENCES, _SPEEDS, strict=True):
        sounds = [sound for part in phonemizer.phonemize("en-us", sentence) for sound in part]
        ids = phonemes_to_ids(sounds, numbers)
        ids = [*ids[: length - 1], ids[-1]] if length else ids
        scales = np.array([0, speed, 0], np.float32)
        yield {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def vocoder_frames() -> Iterator[Feed]:
    """What Piper hands its vocoder for the start of each sentence."""
    model = onnx.load(download("piper"))
    model.graph.output.append(onnx.ValueInfoProto(name=VOCODER_INPUT))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return ({VOCODER_INPUT: session.run([VOCODER_INPUT], feed)[0][..., :_FRAMES]} for feed in phonemes())


def spectrograms() -> Iterator[Feed]:
    """Whisper's features of each spoken sentence."""
    voice, features = onnxruntime.InferenceSession(download("piper")), WhisperFeatureExtractor()
    for feed in phonemes(None):
        speech = resample_poly(voice.run(None, feed)[0].ravel(), 16000, 22050)
        yield dict(features(speech, sampling_rate=16000, return_tensors="np"))


def photographs() -> Iterator[Feed]:
    """At 224 x 224, normalized as for ImageNet."""
    for name in PHOTOGRAPHS:
        pixels = np.atleast_3d(transform.resize(getattr(data, name)(), (224, 224)))
        normalized = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"pixel_values": normalized.transpose(2, 0, 1)[None].astype(np.float32, order="C")}
