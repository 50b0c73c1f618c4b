// Looks at a tensor's device with no operator, as hand-written extensions do.
#include <torch/csrc/utils/pybind.h>

struct Probe {};

static bool is_cuda(const at::Tensor &tensor) { return tensor.is_cuda(); }

PYBIND11_MODULE(extension, module) {
    module.def("is_cuda", &is_cuda);
    pybind11::class_<Probe>(module, "Probe")
        .def(pybind11::init<>())
        .def("ask", [](Probe &, const at::Tensor &tensor) { return is_cuda(tensor); })
        .def_static("of", &is_cuda);
}
