"""What `stoker compile` and the server agree on."""

COMPILE_CACHE_FOLDER = "compile-cache"  # In the model's folder.
# A file, in which the server that is being run for its cache is to name the machine.
COMPILE_CACHE_STAMP_VARIABLE = "COMPILED_BY_STOKER"
