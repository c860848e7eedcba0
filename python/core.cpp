// ortrain._core: the public C++ interface as it is. The package's Python files make it familiar.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ortrain/ortrain.h"

namespace {

namespace api = ortrain::api;
namespace nb = nanobind;
using Path = std::filesystem::path;

api::Array to_array(nb::handle object) {
  const auto array = nb::cast<nb::ndarray<const float, nb::c_contig, nb::device::cpu>>(object);
  return {{array.shape_ptr(), array.shape_ptr() + array.ndim()}, {array.data(), array.data() + array.size()}};
}

nb::object to_numpy(api::Array array) {
  auto* values = new std::vector<float>(std::move(array.values));
  const nb::capsule owner(values, [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  const std::vector<size_t> shape(array.shape.begin(), array.shape.end());
  return nb::cast(nb::ndarray<nb::numpy, float>(values->data(), shape.size(), shape.data(), owner));
}

api::Data to_data(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return nb::cast<Path>(object);
  if (nb::isinstance<nb::list>(object)) return nb::cast<std::vector<Path>>(object);
  return to_array(object);
}

api::Pairs to_pairs(nb::handle parts) {
  return {to_data(parts[0]), to_data(parts[1]), nb::len(parts) > 2 ? std::optional(to_data(parts[2])) : std::nullopt};
}

// A pair, or an object whose next() gives pairs and None and whose `count` is 0 if unknown.
// The caller keeps `object` alive.
api::Source to_source(nb::handle object) {
  if (nb::isinstance<nb::tuple>(object)) return to_pairs(object);
  const auto batches = [object]() -> std::optional<api::Pairs> {
    const nb::gil_scoped_acquire held;
    const nb::object next = object.attr("next")();
    return next.is_none() ? std::nullopt : std::optional(to_pairs(next));
  };
  return api::CountedBatches{batches, nb::cast<int64_t>(object.attr("count"))};
}

// Python runs its signal handlers whenever it is asked whether to stop, so Ctrl-C comes out of that as an exception.
api::Callbacks to_callbacks(nb::handle listener) {
  const auto method = [listener](const char* name) {
    return [=](const auto&... arguments) {
      const nb::gil_scoped_acquire held;
      return listener.attr(name)(arguments...).is(nb::handle(Py_True));
    };
  };
  const auto on_message = [listener](const std::string& message, bool is_warning) {
    const nb::gil_scoped_acquire held;
    listener.attr("on_message")(nb::bytes(message.data(), message.size()),
                                is_warning);  // File names need not be UTF-8.
  };
  api::Callbacks callbacks{nullptr, method("on_epoch"), on_message, method("should_stop")};
  // Steps overlap unless someone watches each.
  const nb::gil_scoped_acquire held;
  if (nb::cast<bool>(listener.attr("watches_steps"))) callbacks.on_step = method("on_step");
  return callbacks;
}

template <typename Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

void translate(const std::exception_ptr& thrown, void* error_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const nb::builtin_exception&) {
    throw;
  } catch (const std::runtime_error& error) {
    const nb::object message = nb::module_::import_("ortrain._messages").attr("in_keywords")(nb::bytes(error.what()));
    PyErr_SetObject(static_cast<PyObject*>(error_type), message.ptr());
  }
}

void bind_model(nb::module_& module) {
  using api::Model;
  using api::Options;
  nb::class_<Model>(module, "Model")
      .def("__init__",
           [](Model* self, const Path& file, const Options& options, nb::handle listener) {
             without_gil([&] { new (self) Model(file, options, to_callbacks(listener)); });
           })
      .def(
          "fit",
          [](Model& self, nb::handle training, nb::handle validation, const Options& options, nb::handle listener) {
            api::Source source = to_source(training);
            auto other = validation.is_none() ? std::nullopt : std::optional(to_source(validation));
            return without_gil(
                [&] { return self.fit(std::move(source), std::move(other), options, to_callbacks(listener)); });
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("evaluate",
           [](Model& self, nb::handle data, const Options& options, nb::handle listener) {
             api::Source source = to_source(data);
             return without_gil([&] { return self.evaluate(std::move(source), options, to_callbacks(listener)); });
           })
      .def("predict",
           [](Model& self, nb::handle images, const Options& options, nb::handle listener) {
             api::Data data = to_data(images);
             return to_numpy(
                 without_gil([&] { return self.predict(std::move(data), options, to_callbacks(listener)); }));
           })
      .def("predict_to",
           [](Model& self, const std::vector<Path>& images, const Path& out, const Options& options,
              nb::handle listener) {
             return without_gil([&] { return self.predict_to(images, out, options, to_callbacks(listener)); });
           })
      .def("optimize",
           [](Model& self, const Path& start, const Path& out, const Options& options, nb::handle listener) {
             return without_gil([&] { return self.optimize(start, out, options, to_callbacks(listener)); });
           })
      .def("inspect", &Model::inspect, nb::call_guard<nb::gil_scoped_release>())
      .def("profile", &Model::profile, nb::call_guard<nb::gil_scoped_release>())
      .def("weights",
           [](Model& self) {
             nb::dict arrays;
             for (auto& [name, array] : without_gil([&] { return self.weights(); }))
               arrays[name.c_str()] = to_numpy(std::move(array));
             return arrays;
           })
      .def("set_weights",
           [](Model& self, const nb::dict& arrays) {
             std::map<std::string, api::Array> weights;
             for (const auto [name, array] : arrays) weights[nb::cast<std::string>(name)] = to_array(array);
             without_gil([&] { self.set_weights(weights); });
           })
      .def("save", &Model::save, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): the macro declares it.
  module.attr("Error") = nb::steal(PyErr_NewExceptionWithDoc(
      "ortrain.Error", "The input, the options or the machine are at fault.", PyExc_RuntimeError, nullptr));
  nb::register_exception_translator(translate, module.attr("Error").ptr());
  bind_model(module);
  module.def("new_unet", &api::new_unet, nb::call_guard<nb::gil_scoped_release>());
  module.def("version", &api::version);
}
