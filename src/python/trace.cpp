#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "python/bindings.h"
#include "trace/doctor.h"
#include "trace/export.h"
#include "trace/live_doctor.h"
#include "trace/loader.h"
#include "trace/replay.h"

namespace stretto::python {
namespace {

namespace tr = detail::trace;

// `read` is a Python function that takes an offset and a size, and returns bytes.
void add_file(tr::Loader& loader, const std::string& name, const py::function& read, bool running) {
  const auto fill = [&](std::uint64_t offset, std::span<char> into) {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    const py::bytes bytes = read(offset, into.size());
    return std::string_view(bytes).copy(into.data(), into.size());
  };
  loader.add({name, fill, running});
}

py::list list_of(const std::vector<tr::Finding>& found) {
  py::list findings;
  for (const auto& [kind, ranks, text] : found) {
    findings.append(
        py::dict(py::arg("kind") = kind, py::arg("ranks") = ranks, py::arg("text") = text));
  }
  return findings;
}

py::dict diagnose_running_job(const std::vector<std::string>& arenas) {
  const tr::LiveDiagnosis job = tr::diagnose_running_job(arenas);
  py::list places;
  for (const auto& [ranks, pids, text] : job.places) {
    places.append(
        py::dict(py::arg("ranks") = ranks, py::arg("pids") = pids, py::arg("text") = text));
  }
  return py::dict(py::arg("ranks") = job.ranks, py::arg("hosts") = job.hosts,
                  py::arg("findings") = list_of(job.findings), py::arg("places") = places,
                  py::arg("notes") = job.notes);
}

py::list channels_of(tr::Loader& loader) {
  py::list channels;
  for (const auto& [index, stream] : loader.trace().channels) {
    const tr::TracedGroup& group = loader.trace().groups[index];
    channels.append(py::make_tuple(index, group.name, group.ranks, stream));
  }
  return channels;
}

void bind_replay(const py::module_& module) {
  using Self = const tr::ReplayOp&;
  py::class_<tr::ReplayOp>(module, "ReplayOp")
      .def_property_readonly("operation", [](Self self) { return name_of(self.entry.op()); })
      .def_property_readonly("dtype",
                             [](Self self) { return detail::name_of(self.entry.signature.dtype); })
      .def_property_readonly(
          "reduction", [](Self self) { return detail::name_of(self.entry.signature.reduction); })
      .def_property_readonly("root", [](Self self) { return self.entry.signature.root; })
      .def_property_readonly("tag", [](Self self) { return self.entry.tag; })
      .def_property_readonly("channel", [](Self self) { return self.entry.channel; })
      .def_property_readonly("number", [](Self self) { return self.entry.number; })
      .def_property_readonly(
          "seconds",
          [](Self self) {
            if (self.entry.started == 0) return 0.0;
            return tr::to_seconds(std::max<tr::Time>(self.entry.finished - self.entry.started, 0));
          })
      .def_readonly("send_counts", &tr::ReplayOp::send_counts)
      .def_readonly("recv_counts", &tr::ReplayOp::recv_counts)
      .def_readonly("shape", &tr::ReplayOp::shape)
      .def_readonly("match_id", &tr::ReplayOp::match_id);

  py::class_<tr::Replay>(module, "Replay")
      .def_readonly("notes", &tr::Replay::notes)
      .def_readonly("peak_bytes", &tr::Replay::peak_bytes)
      .def_property_readonly("size", [](const tr::Replay& self) { return self.ranks.size(); })
      .def_property_readonly("sections",
                             [](const tr::Replay& self) { return self.ranks[0].sections.size(); })
      .def("steps", [](const tr::Replay& self, std::size_t rank, std::size_t section) {
        constexpr std::array kKinds = {"issue", "wait", "call"};
        py::list steps;
        for (const auto& [kind, replay_op, seconds] : self.ranks.at(rank).sections.at(section)) {
          steps.append(py::make_tuple(kKinds.at(static_cast<std::size_t>(kind)), replay_op, seconds,
                                      self.ranks[rank].ops[replay_op]));
        }
        return steps;
      });
}

}  // namespace

void bind_trace(py::module_& module) {
  bind_replay(module);
  module.def("diagnose_running_job", &diagnose_running_job);
  py::class_<tr::Loader>(module, "Trace")
      .def(py::init<bool>())
      .def("add", &add_file)
      .def("refuse", &tr::Loader::refuse)
      .def("summary", &tr::Loader::summary)
      .def("diagnosis",
           [](tr::Loader& self) { return tr::diagnosis_json(tr::diagnose(self.trace())); })
      .def("channels", &channels_of)
      .def("timeline",
           [](tr::Loader& self, const std::vector<int>& suspects) {
             return tr::to_timeline(self.trace(), suspects);
           })
      .def("tables", [](tr::Loader& self) { return tr::to_tables(self.trace()); })
      .def("perfetto", [](tr::Loader& self) { return py::bytes(tr::to_perfetto(self.trace())); })
      .def("chakra",
           [](tr::Loader& self, int rank) { return py::bytes(tr::to_chakra(self.trace(), rank)); })
      .def("param",
           [](tr::Loader& self, int rank) { return py::bytes(tr::to_param(self.trace(), rank)); })
      .def("replay", [](tr::Loader& self) { return tr::plan_replay(self.trace()); });
}

}  // namespace stretto::python
