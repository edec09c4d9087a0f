"""Rows that reorder and reduce, beside the array libraries, on the CPU or a GPU."""
