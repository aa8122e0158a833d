def quantize_for(*a):
    raise NotImplementedError
