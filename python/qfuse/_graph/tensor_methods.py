"""What the methods and attributes of a tensor do, where no op shows it."""

# These say nothing about a tensor that its dtype, device and layout don't.
TENSOR_METADATA = frozenset(
    "shape size stride dim ndim ndimension numel nelement __len__ dtype device layout type "
    "requires_grad is_contiguous is_floating_point is_complex is_signed is_conj is_neg is_cpu "
    "is_cuda is_xpu is_mps is_meta is_xla is_mtia is_sparse is_sparse_csr is_nested is_quantized "
    "is_mkldnn get_device element_size itemsize nbytes dim_order result_type promote_types "
    "can_cast is_same_size has_names names __hash__ _get_data_attr __iter__ data "
    "storage_offset tolist "
    "_set_grad_enabled _parse_to _assert sym_int sym_float sym_max sym_min".split()
)
# Where the recorder isn't told of a call, its name is all that shows these.
READS_A_TENSOR = frozenset("tolist numpy data_ptr untyped_storage _version grad_fn".split())
# These read or change a tensor in ways that no op shows.
OPAQUE_TENSOR_METHODS = {
    **dict.fromkeys(
        "numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr untyped_storage storage "
        "apply_ map_ __reduce_ex__ __deepcopy__ record_stream share_memory_".split(),
        "it reaches a tensor's memory with {}",
    ),
    **dict.fromkeys(["__repr__", "__format__"], "it prints a tensor"),
    **dict.fromkeys(
        "backward grad register_hook retain_grad requires_grad_ detach_".split(),
        "it uses autograd's {}",
    ),
}
