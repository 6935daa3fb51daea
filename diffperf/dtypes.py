"""The number formats that kernels compute in, and the ways people spell them."""

from diffperf.errors import unknown

BYTES = {"fp32": 4.0, "tf32": 4.0, "fp16": 2.0, "bf16": 2.0, "fp8": 1.0, "fp4": 0.5, "int8": 1.0}
BYTES |= {"fp64": 8.0, "fp8_block": 1.0, "int4": 0.5, "mxfp4": 0.5}
DTYPES = tuple(BYTES)
"""In the order of the codes that workloads carry."""
WEIGHTS_ONLY = ("int4", "mxfp4")
"""Formats that weights are stored in, but that no product is computed in."""
COMPUTED = tuple(name for name in DTYPES if name not in WEIGHTS_ONLY)

_SCALE_BYTES = {"fp8_block": 4 / 128**2, "fp4": 1 / 16, "mxfp4": 1 / 32, "int4": 2.5 / 128}
"""Bytes of scales per weight. fp8_block has an fp32 for each block of 128 x 128, fp4 and mxfp4 a
byte for every 16 and 32 weights, and int4 an fp16 and a 4-bit zero point for every 128. One scale
for a whole row counts as nothing."""
STORED_BYTES = {name: width + _SCALE_BYTES.get(name, 0) for name, width in BYTES.items()}
"""The bytes of one stored weight, with its share of the scales."""

_SPELLINGS = {
    "fp32": "float32 float f32 single",
    "tf32": "tfloat32 tensorfloat32",
    "fp16": "float16 half f16",
    "bf16": "bfloat16 bfloat nvbfloat16",
    "fp8": "float8 f8 e4m3 e5m2 fp8e4m3 fp8e5m2 float8e4m3 float8e4m3fn float8e4m3fnuz float8e5m2 "
    "f8e4m3 f8e5m2 nvfp8e4m3 nvfp8e5m2",
    "fp4": "float4 f4 nvfp4 e2m1 float4e2m1fn float4e2m1fnx2",
    "int8": "i8 s8 signedchar",
    "fp64": "float64 double f64",
    "fp8_block": "fp8block blockfp8 fp8blockwise fp8blockscale",
    "int4": "i4 s4 uint4 int4wo awq gptq w4a16",
    "mxfp4": "w4a16mxfp4",
}
_CANONICAL = {word: name for name, words in _SPELLINGS.items() for word in (name, *words.split())}
_UNSCALED = {"fp8_block": "fp8", "mxfp4": "fp4"}
_ONLY_MOVED = {
    1: "bool byte char unsignedchar uint8",
    2: "short shortint int16",
    4: "int unsignedint int32 uint32",
    8: "long longint longlong int64 uint64",
}
"""By their bytes, the types that copies and collectives move but no kernel here computes in."""
_WIDTHS = {word: float(width) for width, words in _ONLY_MOVED.items() for word in words.split()}


def _word(spelling: object) -> str:
    """A type's name in lower case, without its namespace or separators."""
    text = str(getattr(spelling, "__name__", spelling)).strip().lower()
    word = text.replace("::", ".").rpartition(".")[2]
    return word.replace("_", "").replace("-", "").replace(" ", "")


def find_dtype(spelling: object) -> str | None:
    """The name in `COMPUTED` for `half`, `torch.bfloat16`, `jnp.float32` and the like, or None.

    Products in mxfp4 run at the rate of fp4.
    """
    name = "fp4" if _word(spelling) == "mxfp4" else _CANONICAL.get(_word(spelling))
    return None if name in WEIGHTS_ONLY else name


def canonical_dtype(spelling: object) -> str:
    """Like `find_dtype`, but among all `DTYPES`, and an unknown spelling is an error."""
    if (name := _CANONICAL.get(_word(spelling))) is None:
        raise unknown("dtype", spelling, DTYPES)
    return name


def tensor_dtype(spelling: object) -> str:
    """The precision whose peak a datasheet gives for a format: its scales change no rate."""
    name = canonical_dtype(spelling)
    if name == "int4":
        raise unknown("dtype", spelling, [each for each in COMPUTED if each not in _UNSCALED])
    return _UNSCALED.get(name, name)


def element_bytes(spelling: object) -> float:
    """The width of one element of a precision, or of a type such as `int64` or `bool`."""
    return _WIDTHS.get(_word(spelling)) or BYTES[canonical_dtype(spelling)]
