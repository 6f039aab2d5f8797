import itertools

import pytest
import torch

from tests.doctor.building import load_broken

_numbers = itertools.count()


@pytest.fixture
def ops():
    """The ops of extensions/broken.cpp."""
    return load_broken()


@pytest.fixture
def library():
    """A namespace of the test's own, at torch.ops.<library.ns>."""
    library = torch.library.Library(f"scratch{next(_numbers)}", "FRAGMENT")
    _kept.append(library)
    return library


_kept = []
