with_cuda: bool
