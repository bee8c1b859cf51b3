"""The operators of `torch.nn.functional`, for any kind of array, as thin wrappers over library/*.tc.

ops.conv2d(images, filters, bias, stride=2, padding=1)

A wrapper checks its options and makes views. All arithmetic is in a formula, and every gradient is derived.
"""
