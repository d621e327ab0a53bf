"""The `cifar` suite: training a small convolutional network on CIFAR-10."""
