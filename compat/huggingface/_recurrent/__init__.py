"""Blocks whose mixers are recurrent or convolutional: their segments, and their packed documents."""
