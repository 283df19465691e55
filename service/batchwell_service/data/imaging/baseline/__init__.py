"""A decoder for the commonest kind of JPEG: 8-bit YCbCr in one Huffman-coded scan.

It gives libjpeg's pixels exactly, in about half the time: libjpeg spends most of its own on Huffman
codes, one at a time, where this takes several in a step, and at several places at once. Outside the
part that is asked for, it only checks the codes. A file that is unusual, or whose codes are wrong,
is left to libjpeg. Damage that only overflows the inverse DCT passes in both, and there libjpeg's
own pixels depend on the processor.
"""
