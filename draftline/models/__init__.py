"""Checkpoints, the decoder, the MTP head and the kernels they run on."""
