"""Independent random streams, all derived from the manifest's one seed."""

import hashlib


def derive_seed(seed: int, *labels: object) -> int:
    digest = hashlib.sha256("/".join(map(str, (seed, *labels))).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
