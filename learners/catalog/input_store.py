"""The catalog's inputs as MessagePack: each POI's declared metadata, and its statistics from each partition.

The inputs of a POI are a linked list of blocks in one array of 32-bit words, in ascending order of partition index.
A block starts with the next block's offset, the partition index and the length in bytes.
"""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.jit import compile_kernel_without_refcount

DECLARED_PARTITION_INDEX = -1
"""The partition index under which the metadata from `poi` events is stored."""
NEXT_WORD, PARTITION_WORD, _LENGTH_WORD = 0, 1, 2
_HEADER_WORD_COUNT = 3
_ALIGNMENT_WORD_COUNT = 4
_LINEAR_CLASS_COUNT = 256  # Larger blocks are rounded up to a power of two.
_GROWTH_FACTOR = 1.01  # `resize` fills the added words, so they take memory at once.


class InputStore(NamedTuple):
    """`words[0]` is the number of words in use. `free_blocks` has the first free block of each size class, or 0."""

    words: np.ndarray
    free_blocks: np.ndarray


def create_input_store() -> InputStore:
    return InputStore(np.ones(1, np.int32), np.zeros(_LINEAR_CLASS_COUNT + 32, np.int32))


def reserve_input_bytes(store: InputStore, input_count: int, byte_count: int) -> None:
    """Make room for inputs of `byte_count` bytes in all. This reallocates `words`, so it must have no views."""
    if (word_count := int(store.words[0]) + byte_count // 2 + 8 * input_count) > len(store.words):
        store.words.resize(int(_GROWTH_FACTOR * word_count), refcheck=False)


@compile_kernel_without_refcount
def get_data_start(block: int) -> int:
    """Return the byte offset in `words` of the input in `block`."""
    return 4 * (block + _HEADER_WORD_COUNT)


@compile_kernel_without_refcount
def get_data_stop(words: np.ndarray, block: int) -> int:
    return get_data_start(block) + words[block + _LENGTH_WORD]


@compile_kernel_without_refcount
def _find_size_class(length: int) -> tuple[int, int]:
    """Return the size class and the number of words of a block for `length` bytes."""
    size_class = (_HEADER_WORD_COUNT + (length + 3) // 4 + _ALIGNMENT_WORD_COUNT - 1) // _ALIGNMENT_WORD_COUNT
    if size_class <= _LINEAR_CLASS_COUNT:
        return size_class, size_class * _ALIGNMENT_WORD_COUNT
    exponent = 1
    while _LINEAR_CLASS_COUNT << exponent < size_class:
        exponent += 1
    return _LINEAR_CLASS_COUNT + exponent, (_LINEAR_CLASS_COUNT << exponent) * _ALIGNMENT_WORD_COUNT


@compile_kernel_without_refcount
def replace_input(store: InputStore, first_block: int, partition_index: int, data: np.ndarray) -> int:
    """Replace one input in the list that starts at `first_block`, or remove it if `data` is empty.

    Returns the list's new first block.
    """
    words, previous_block, block = store.words, 0, first_block
    while block and words[block + PARTITION_WORD] < partition_index:
        previous_block, block = block, to_int(words[block + NEXT_WORD])
    if block and words[block + PARTITION_WORD] == partition_index:
        freed_block, block = block, to_int(words[block + NEXT_WORD])
        size_class, word_count = _find_size_class(to_int(words[freed_block + _LENGTH_WORD]))
        words[freed_block : freed_block + word_count] = 0
        words[freed_block + NEXT_WORD], store.free_blocks[size_class] = store.free_blocks[size_class], freed_block
    if len(data):
        size_class, word_count = _find_size_class(len(data))
        next_block, block = block, to_int(store.free_blocks[size_class])
        if block:
            store.free_blocks[size_class] = words[block + NEXT_WORD]
        else:
            block = to_int(words[0])
            words[0] += word_count
        words[block + NEXT_WORD], words[block + PARTITION_WORD] = next_block, partition_index
        words[block + _LENGTH_WORD] = len(data)
        destination = words.view(np.uint8)[get_data_start(block) :]
        for index in range(len(data)):
            destination[index] = data[index]
    if previous_block:
        words[previous_block + NEXT_WORD] = block
    return first_block if previous_block else block


def read_inputs(store: InputStore, first_block: int) -> dict[int, bytes]:
    """Return the inputs in the list that starts at `first_block`, by partition index."""
    inputs, block = {}, first_block
    while block:
        next_block, partition_index, length = store.words[block : block + _HEADER_WORD_COUNT].tolist()
        start = 4 * (block + _HEADER_WORD_COUNT)
        inputs[partition_index], block = store.words.view(np.uint8)[start : start + length].tobytes(), next_block
    return inputs
