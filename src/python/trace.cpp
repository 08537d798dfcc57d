#include "base/machine.h"
#include "python/bindings.h"
#include "trace/doctor.h"
#include "trace/export.h"
#include "trace/loader.h"
#include "trace/replay.h"

namespace stretto::python {
namespace {

namespace tr = detail::trace;

// `read(offset, size)` gives bytes.
void add_file(tr::Loader& loader, const std::string& name, const py::function& read, bool running) {
  const auto fill = [&](std::uint64_t offset, std::span<char> into) {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    const py::bytes bytes = read(offset, into.size());
    return std::string_view(bytes).copy(into.data(), into.size());
  };
  loader.add({name, fill, running});
}

py::list findings_of(tr::Loader& loader) {
  py::list findings;
  for (const auto& [kind, ranks, text] : tr::diagnose(loader.trace())) {
    findings.append(
        py::dict(py::arg("kind") = kind, py::arg("ranks") = ranks, py::arg("text") = text));
  }
  return findings;
}

py::list channels_of(tr::Loader& loader) {
  py::list channels;
  for (const auto& [index, stream] : loader.trace().channels) {
    const tr::GroupInfo& group = loader.trace().groups[index];
    channels.append(py::make_tuple(index, group.name, group.ranks, stream));
  }
  return channels;
}

void bind_replay(const py::module_& module) {
  using Errand = const tr::Errand&;
  py::class_<tr::Errand>(module, "Errand")
      .def_property_readonly("operation", [](Errand self) { return name_of(self.entry.op()); })
      .def_property_readonly(
          "dtype", [](Errand self) { return detail::name_of(self.entry.signature.dtype); })
      .def_property_readonly(
          "reduction", [](Errand self) { return detail::name_of(self.entry.signature.reduction); })
      .def_property_readonly("root", [](Errand self) { return self.entry.signature.root; })
      .def_property_readonly("tag", [](Errand self) { return self.entry.tag; })
      .def_property_readonly("channel", [](Errand self) { return self.entry.channel; })
      .def_property_readonly("number", [](Errand self) { return self.entry.number; })
      .def_property_readonly("seconds",
                             [](Errand self) {
                               return self.entry.started != 0
                                          ? tr::to_seconds(std::max<tr::Time>(
                                                self.entry.finished - self.entry.started, 0))
                                          : 0;
                             })
      .def_readonly("given", &tr::Errand::given)
      .def_readonly("taken", &tr::Errand::taken)
      .def_readonly("shape", &tr::Errand::shape)
      .def_readonly("meeting", &tr::Errand::meeting);

  py::class_<tr::Replay>(module, "Replay")
      .def_readonly("notes", &tr::Replay::notes)
      .def_readonly("peak_bytes", &tr::Replay::peak_bytes)
      .def_property_readonly("size", [](const tr::Replay& self) { return self.ranks.size(); })
      .def_property_readonly("legs",
                             [](const tr::Replay& self) { return self.ranks[0].legs.size(); })
      .def("steps", [](const tr::Replay& self, std::size_t rank, std::size_t leg) {
        constexpr std::array kKinds = {"issue", "wait", "call"};
        py::list steps;
        for (const auto& [kind, errand, seconds] : self.ranks.at(rank).legs.at(leg)) {
          steps.append(py::make_tuple(kKinds.at(static_cast<std::size_t>(kind)), errand, seconds,
                                      self.ranks[rank].errands[errand]));
        }
        return steps;
      });
}

}  // namespace

void bind_trace(py::module_ module) {
  module.def("obtainable_bytes", [] { return detail::obtainable_bytes(); });
  bind_replay(module);
  py::class_<tr::Loader>(module, "Trace")
      .def(py::init<bool>())
      .def("add", &add_file)
      .def("refuse", &tr::Loader::refuse)
      .def("summary", &tr::Loader::summary)
      .def("findings", &findings_of)
      .def("channels", &channels_of)
      .def("timeline", [](tr::Loader& self) { return tr::to_timeline(self.trace()); })
      .def("perfetto", [](tr::Loader& self) { return py::bytes(tr::to_perfetto(self.trace())); })
      .def("chakra",
           [](tr::Loader& self, int rank) { return py::bytes(tr::to_chakra(self.trace(), rank)); })
      .def("param",
           [](tr::Loader& self, int rank) { return py::bytes(tr::to_param(self.trace(), rank)); })
      .def("replay", [](tr::Loader& self) { return tr::plan_replay(self.trace()); });
}

}  // namespace stretto::python
