"""Records that were published beyond the last state, which a run that resumes from that state makes again."""

import hashlib
from collections import Counter

_DIGEST_BYTES = 12


class Replay:
    """Each digest is either awaited (published, and not made again yet) or seen since the last commit."""

    def __init__(self, digests: bytes) -> None:
        self.awaited = Counter(digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES))
        self._seen = bytearray()

    def see(self, identity: bytes, *, resuming: bool) -> bool:
        """Whether the record is published already."""
        digest = hashlib.sha256(identity).digest()[:_DIGEST_BYTES]
        self._seen += digest
        if not resuming or digest not in self.awaited:
            return False
        self.awaited[digest] -= 1
        if not self.awaited[digest]:
            del self.awaited[digest]
        return True

    def commit(self) -> None:
        self._seen.clear()

    def dump(self) -> bytes:
        return b"".join(self.awaited.elements()) + self._seen
