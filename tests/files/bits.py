def assert_same(found, expected):
    """Two mappings of arrays agree in names, types, shapes and every bit."""
    assert sorted(found) == sorted(expected)
    for key, array in expected.items():
        assert (found[key].dtype, found[key].shape) == (array.dtype, array.shape), key
        assert found[key].tobytes() == array.tobytes(), key
