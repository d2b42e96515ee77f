"""Four models with trained weights, each with the way that it is cut and with real inputs.

The ResNet and the decoder are published as weights only, so their graphs are built here. To keep a run short, the
decoder has DistilGPT2's first two layers and its most common tokens.
"""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.real_models import MODELS, download
from tests.support.onnx_models import model_from

_TEXTS = ["The children walked home through the park, because the last bus had already left.", "It rained all day."]
_PHONEMES = "ðə tʃˈɪldɹən wˈɔːkt hˈoʊm."  # noqa: RUF001
_LAYERS, _WORDS, _SIDE = 2, 8192, 96


@dataclass
class Subject:
    model: Path
    accelerated: list[str]
    """The operators of the first device."""
    feed: dict[str, np.ndarray]
    options: dict = field(default_factory=dict)


def _padded(rows: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    ids = np.array([row + [0] * (lengths.max() - len(row)) for row in rows])
    return ids, (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)


def minilm(folder: Path, name: str = "minilm") -> Subject:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODELS[name][0], "tokenizer.json"))
    tokenizer.no_padding()
    ids, mask = _padded([tokenizer.encode(*_TEXTS).ids, tokenizer.encode(_TEXTS[1]).ids])
    types, _ = _padded([tokenizer.encode(*_TEXTS).type_ids, [0]])
    return Subject(download(name), ["Softmax"], {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})


def piper(folder: Path) -> Subject:
    repository, file = MODELS["piper"]
    table = json.loads(Path(hf_hub_download(repository, f"{file}.json")).read_text())["phoneme_id_map"]
    ids = [*(number for sound in f"^{_PHONEMES}" for number in (*table[sound], *table["_"])), *table["$"]]
    feed = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0.667, 1, 0.8])}
    return Subject(download("piper"), ["ConvTranspose"], feed)


def resnet(folder: Path) -> Subject:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name.replace(".", "_"): value for name, value in weights.items() if value.ndim}
    lines = []

    def convolved(x: str, conv: str, norm: str, stride: int) -> str:
        pads = [weights[f"{conv}_weight"].shape[-1] // 2] * 4
        lines.append(f"{conv} = Conv<strides = {[stride] * 2}, pads = {pads}>({x}, {conv}_weight)")
        parameters = ", ".join(f"{norm}_{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        lines.append(f"{norm} = BatchNormalization({conv}, {parameters})")
        return norm

    lines.append(f"stem = Relu({convolved('image', 'conv1', 'bn1', 2)})")
    lines.append("pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(stem)")
    x = "pooled"
    for block in (f"layer{layer}_{number}" for layer in range(1, 5) for number in range(2)):
        stride = 2 if f"{block}_downsample_0_weight" in weights else 1
        lines.append(f"{block}_r = Relu({convolved(x, f'{block}_conv1', f'{block}_bn1', stride)})")
        branch = convolved(f"{block}_r", f"{block}_conv2", f"{block}_bn2", 1)
        skip = convolved(x, f"{block}_downsample_0", f"{block}_downsample_1", 2) if stride == 2 else x
        lines.append(f"{block}_sum = Add({branch}, {skip}) {block} = Relu({block}_sum)")
        x = block
    lines.append(f"mean = GlobalAveragePool({x}) flat = Flatten(mean) y = Gemm<transB = 1>(flat, fc_weight, fc_bias)")
    text = f"g (float[batch, 3, {_SIDE}, {_SIDE}] image) => (float[batch, 1000] y) {{ {' '.join(lines)} }}"
    onnx.save(model_from(text, **weights), folder / "resnet.onnx")
    photo = Image.open(Path(find_spec("skimage").origin).parent / "data" / "chelsea.png").resize((_SIDE, _SIDE))
    pixels = (np.asarray(photo) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return Subject(folder / "resnet.onnx", ["Add"], {"image": pixels.transpose(2, 0, 1)[None].astype(np.float32)})


_DECODER_START = """
    words = Gather(wte_weight, input_ids) places = Gather(wpe_weight, position_ids) x0 = Add(words, places)
    total = Shape<start = 1>(attention_mask) end = Squeeze(total) columns = Range(zero, end, one)
    rows = Unsqueeze(position_ids, row_axes) is_earlier = LessOrEqual(columns, rows)
    mask = Unsqueeze(attention_mask, mask_axes) is_real = Cast<to = 9>(mask) is_seen = And(is_earlier, is_real)
    bias = Where(is_seen, nothing, lowest)
"""
_DECODER_LAYER = """
    n@ = LayerNormalization(x@, h_@_ln_1_weight, h_@_ln_1_bias)
    m@ = MatMul(n@, h_@_attn_c_attn_weight) qkv@ = Add(m@, h_@_attn_c_attn_bias)
    r@ = Reshape(qkv@, heads) t@ = Transpose<perm = [0, 2, 1, 3]>(r@) q@, k@, v@ = Split<axis = 1, num_outputs = 3>(t@)
    present_key@ = Concat<axis = 2>(past_key@, k@) present_value@ = Concat<axis = 2>(past_value@, v@)
    kt@ = Transpose<perm = [0, 1, 3, 2]>(present_key@) s@ = MatMul(q@, kt@) d@ = Mul(s@, eighth) b@ = Add(d@, bias)
    p@ = Softmax<axis = 3>(b@) a@ = MatMul(p@, present_value@) u@ = Transpose<perm = [0, 2, 1, 3]>(a@)
    j@ = Reshape(u@, joined) o@ = MatMul(j@, h_@_attn_c_proj_weight) ob@ = Add(o@, h_@_attn_c_proj_bias)
    y@ = Add(x@, ob@) l@ = LayerNormalization(y@, h_@_ln_2_weight, h_@_ln_2_bias)
    f@ = MatMul(l@, h_@_mlp_c_fc_weight) fb@ = Add(f@, h_@_mlp_c_fc_bias) g@ = Gelu<approximate = "tanh">(fb@)
    e@ = MatMul(g@, h_@_mlp_c_proj_weight) eb@ = Add(e@, h_@_mlp_c_proj_bias) x# = Add(y@, eb@)
"""


def decoder(folder: Path) -> Subject:
    stored = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    weights = {name.removeprefix("transformer.").replace(".", "_"): value for name, value in stored.items()}
    weights |= {"wte_weight": weights["wte_weight"][:_WORDS], "head": weights["wte_weight"][:_WORDS].T.copy()}
    layers = "".join(_DECODER_LAYER.replace("@", str(n)).replace("#", str(n + 1)) for n in range(_LAYERS))
    end = f"last = LayerNormalization(x{_LAYERS}, ln_f_weight, ln_f_bias) logits = MatMul(last, head)"
    body = _DECODER_START + layers + end
    caches = [f"{part}{n}" for n in range(_LAYERS) for part in ("key", "value")]
    inputs = "int64[batch, length] input_ids, int64[batch, total] attention_mask, int64[batch, length] position_ids"
    inputs += "".join(f", float[batch, 12, past, 64] past_{name}" for name in caches)
    outputs = f"float[batch, length, {_WORDS}] logits"
    outputs += "".join(f", float[batch, 12, total, 64] present_{name}" for name in caches)
    constants = {"zero": np.array(0), "one": np.array(1), "row_axes": [1, 3], "mask_axes": [1, 2]}
    constants |= {"heads": [0, 0, 36, 64], "joined": [0, 0, 768], "eighth": np.float32(0.125)}
    constants |= {"nothing": np.float32(0), "lowest": np.finfo(np.float32).min}
    used = {name: value for name, value in weights.items() if name in body}
    model = model_from(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset=20, **used, **constants)
    onnx.save(model, folder / "decoder.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))
    ids, mask = _padded([[each for each in tokenizer.encode(text).ids if each < _WORDS] for text in _TEXTS])
    feed = {"input_ids": ids, "attention_mask": mask, "position_ids": np.tile(np.arange(ids.shape[1]), (2, 1))}
    feed |= {f"past_{name}": np.zeros((2, 12, 0, 64), np.float32) for name in caches}
    return Subject(folder / "decoder.onnx", ["Softmax"], feed, {"state": "present_*=past_*"})


SUBJECTS = {"minilm": minilm, "resnet": resnet, "decoder": decoder, "piper": piper}
