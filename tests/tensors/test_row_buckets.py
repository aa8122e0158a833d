from dtype_bridge.tensors.row_buckets import bucket


def test_a_size_goes_up_to_the_next_bucket():
    buckets = [
        0,
        1,
        4,
        8,
        16,
        32,
        64,
        128,
        160,
        192,
        224,
        256,
        320,
        384,
        448,
        512,
        640,
        768,
        896,
        1024,
    ]
    for size in range(1025):
        assert bucket(size) == min(each for each in buckets if each >= size)
