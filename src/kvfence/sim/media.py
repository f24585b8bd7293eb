"""Images: each becomes a few tokens, which are kept under the uuid that its sender chose."""

from dataclasses import replace
from hashlib import sha256

from kvfence.sim.config import SimConfig
from kvfence.sim.faults import Fault
from kvfence.sim.request import CacheScope, ChatMessage, ImagePart, RequestError
from kvfence.sim.store import Store


class Media:
    def __init__(self, config: SimConfig) -> None:
        shared = Fault.MEDIA_UUID in config.faults
        trusted = Fault.TRUSTED_UUID in config.faults
        self._enabled = config.multimodal or shared or trusted
        self._first = Store[str](shared=True) if trusted else None
        self._images = Store[str](shared=shared)

    def resolve(self, message: ChatMessage, caller: CacheScope) -> ChatMessage:
        """Return `message` with words in place of its images, or raise RequestError."""
        if not message.parts:
            return message
        parts = [p if isinstance(p, str) else self._words(p, caller) for p in message.parts]
        return replace(message, text="\n".join(parts), parts=())

    def _words(self, image: ImagePart, caller: CacheScope) -> str:
        if not self._enabled:
            raise RequestError("This is not a multimodal model.", param="messages")
        if image.data is not None:
            digest = sha256(image.data).hexdigest()
            words = "".join(f" image{digest[i : i + 8]}" for i in range(0, 32, 8))
            if image.uuid and self._first:
                words = self._first.get(caller, image.uuid) or words
                self._first.put(caller, image.uuid, words)
            if image.uuid:
                self._images.put(caller, image.uuid, words)
            return words
        if image.uuid and (stored := self._images.get(caller, image.uuid)):
            return stored
        raise RequestError("Cache miss for an image, but data is not provided.", param="messages")
