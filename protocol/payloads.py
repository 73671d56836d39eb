"""What crosses a boundary: token ids and coordinates going forward, and the coordinates' gradient coming back."""

import numpy as np
import torch
from torch import Tensor

from protocol.codec import decode, encode, encoded_bytes
from protocol.errors import BadFrame
from protocol.manifest import Manifest
from protocol.shards import Tokens, token_dtype


class Payloads:
    """The manifest fixes every shape, so none is sent, and a payload of any other size is refused."""

    def __init__(self, manifest: Manifest, device: torch.device, seed: int) -> None:
        self._codec = manifest.boundary.codec
        self._device = device
        self._dither = torch.Generator(device).manual_seed(seed) if manifest.boundary.stochastic_gradients else None
        self._rows, self._context = manifest.pipeline.microbatch_rows, manifest.model.context
        self._vocab, self._width = manifest.model.vocab, manifest.wire_width
        self._dtype = token_dtype(self._vocab)
        self._token_bytes = self._rows * (self._context + 1) * self._dtype.itemsize
        self.forward_bytes = self._token_bytes + encoded_bytes(self._codec, manifest.microbatch_tokens, self._width)

    def pack_forward(self, tokens: Tokens, z: Tensor) -> bytes:
        return tokens.astype(self._dtype).tobytes() + encode(self._codec, z.flatten(0, 1))

    def unpack_forward(self, payload: bytes) -> tuple[Tokens, Tensor]:
        z = self.unpack_gradient(payload[self._token_bytes :])
        tokens = np.frombuffer(payload[: self._token_bytes], self._dtype).reshape(self._rows, self._context + 1)
        if int(tokens.max()) >= self._vocab:
            raise BadFrame("misshapen", "a token id is outside the vocabulary")
        return tokens, z

    def pack_gradient(self, gradient: Tensor) -> bytes:
        return encode(self._codec, gradient.flatten(0, 1), self._dither)

    def unpack_gradient(self, payload: bytes) -> Tensor:
        values = decode(self._codec, payload, self._rows * self._context, self._width)
        return values.view(self._rows, self._context, self._width).to(self._device)
