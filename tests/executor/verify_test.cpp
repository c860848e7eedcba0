// Each kind of fault is planted in a sound program, and must be caught.
#include "compiler/program/verify.h"

#include <gtest/gtest.h>

#include "compiler/search/plan.h"
#include "runtime/error.h"
#include "tests/executor/steps.h"

namespace ortrain::testing {
namespace {

class Verifier : public ::testing::Test {
 protected:
  Program program = *make_plan(unet_step({}).graph, *cpu_devices(3), {Strategy::spatial}).program;

  template <typename Action>
  int first(int skip = 0) const {
    int index = 0;
    while (program.instructions.at(index).as<Action>() == nullptr || skip-- > 0) ++index;
    return index;
  }

  template <typename Action>
  Action& action(int skip = 0) {
    return std::get<Action>(program.instructions[first<Action>(skip)].action);
  }

  void expect_caught(const std::string& words) const {
    try {
      verify(program);
      ADD_FAILURE() << "the fault was not caught";
    } catch (const InternalError& error) {
      EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
    }
  }
};

TEST_F(Verifier, AcceptsASoundProgram) { EXPECT_NO_THROW(verify(program)); }

TEST_F(Verifier, CatchesMissingWaits) {
  int planted = 0;
  for (size_t index = 0; index < program.instructions.size(); index += 7) {
    for (auto* waits : {&program.instructions[index].waits, &program.instructions[index].waits_for_previous_run}) {
      if (waits->empty()) continue;
      const std::vector<int> sound = std::exchange(*waits, {});
      expect_caught("races");
      *waits = sound;
      ++planted;
    }
  }
  EXPECT_GT(planted, 20);
}

TEST_F(Verifier, CatchesARaceBetweenRuns) {
  for (Instruction& instruction : program.instructions) instruction.waits_for_previous_run.clear();
  expect_caught("races");
}

TEST_F(Verifier, CatchesAReadOfWhatWasNeverWritten) {
  program.variables.clear();
  expect_caught("never written");
}

TEST_F(Verifier, CatchesABufferOverALiveOne) {
  const int last_variable_of_device_0 = program.variables.back().buffers[0];
  program.buffers[action<ReadInput>().target.buffer].offset = program.buffers[last_variable_of_device_0].offset;
  expect_caught("overlap");
}

TEST_F(Verifier, CatchesAnOutputOverItsInput) {
  const Launch& launch = action<Launch>();
  program.buffers[launch.outputs[0].buffer].offset = program.buffers[launch.inputs[0].buffer].offset;
  expect_caught("overlap");
}

TEST_F(Verifier, CatchesAWaitThatCouldDeadlock) {
  program.instructions[first<Launch>()].waits.push_back(first<AllReduce>());
  expect_caught("deadlock");
}

TEST_F(Verifier, CatchesCollectivesInAnotherOrder) {
  std::swap(action<AllReduce>(1), action<AllReduce>(program.devices.size() * 5 + 1));
  expect_caught("collective");
}

TEST_F(Verifier, CatchesADeviceThatSkipsACollective) {
  program.instructions[first<AllReduce>(2)].action = Launch{action<Launch>().op};
  expect_caught("not met by cpu:2");
}

TEST_F(Verifier, CatchesAKernelOnAnotherDevicesMemory) {
  action<Launch>().inputs[1].buffer = action<Launch>(1).inputs[1].buffer;
  expect_caught("not its own");
}

TEST_F(Verifier, CatchesABufferPastItsArena) {
  program.arena_bytes[1][0] /= 2;
  expect_caught("outside");
}

TEST_F(Verifier, CatchesASplitColocationGroup) {
  VariableSlot stray = program.variables[0];
  stray.name = "stray";
  stray.buffers.pop_back();
  program.variables.push_back(stray);
  expect_caught("'stray' are colocated");
}

}  // namespace
}  // namespace ortrain::testing
