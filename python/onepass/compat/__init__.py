"""Other packages' functions, under their own names and signatures, for inference on onepass.

Each module is named for the package that it stands in for. An option that onepass cannot serve
raises an error; it is never ignored.
"""
