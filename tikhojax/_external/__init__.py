"""The matrices of other libraries, as operators."""
