"""The measurements behind `torch-mlu-cross bench`."""
