"""The kernels behind PyTorch's scaled_dot_product_attention, each as a back end.

They are called as ATen operators, since the public function does not return the log-sum-exp.
"""
