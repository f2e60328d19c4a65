"""Seeds derive from (run seed, purpose, counters), so no two uses share a random stream."""

import zlib

import numpy as np


def seed_words(seed: int, purpose: str, *counters: int) -> np.ndarray:
    """64 random bits, as two uint32 words: the data of a JAX key."""
    spawn_key = (zlib.crc32(purpose.encode()), *counters)
    return np.random.SeedSequence(seed, spawn_key=spawn_key).generate_state(2)


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """A seed for a simulator. It has 31 bits, since many pass it on to C as an int."""
    return int(seed_words(seed, purpose, *counters)[0] >> 1)


def draw_words(random: np.random.Generator) -> np.ndarray:
    return random.integers(2**32, size=2, dtype=np.uint32)
