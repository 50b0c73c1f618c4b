"""The torch calls that give the same result on the host as on a GPU, by name."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They read or set what does not depend on the device, or read a value. "=" is a setter.
QUERIES = _names("""
    shape size stride storage_offset dim ndim ndimension numel nelement __len__ element_size
    itemsize nbytes dtype layout names is_contiguous is_floating_point is_complex is_signed is_meta
    is_sparse is_sparse_csr is_quantized is_nested is_mkldnn is_mps is_xla is_xpu is_conj is_neg
    is_inference is_leaf requires_grad requires_grad_ grad grad_fn _base _cdata __hash__
    _has_compatible_shallow_copy_type item tolist __bool__ __int__ __float__ __index__
    data= requires_grad= _backward_hooks _backward_hooks=
""")
# Their result is on their first argument's device, and is either a view of it or a plain copy.
VIEWS_AND_COPIES = _names("""
    data detach detach_ view view_as reshape reshape_as flatten unflatten squeeze squeeze_ unsqueeze
    unsqueeze_ permute transpose transpose_ t t_ T mT swapaxes movedim expand expand_as broadcast_to
    narrow select split chunk unbind __iter__ diagonal as_strided unfold clone contiguous repeat
    flip tril triu zero_ fill_ zeros_ ones_ constant_
""")
ADDRESSES = _names("data_ptr untyped_storage")
CASTS = _names("half float double bfloat16 long int short bool")

# Factories that take a size, each with its uninitialised kin and the value that fills the result.
FILLED: dict[str, tuple[str, int | None]] = {
    pattern.format(name): (pattern.format("empty"), value)
    for pattern in ("{}", "{}_like", "new_{}")
    for name, value in (("empty", None), ("zeros", 0), ("ones", 1))
}
FACTORIES = frozenset(FILLED) | _names(
    "full full_like new_full tensor as_tensor new_tensor eye arange"
)
