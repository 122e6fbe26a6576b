#include "proto/convert.h"

#include <gmock/gmock.h>
#include <google/protobuf/util/message_differencer.h>
#include <shardrun/v1/agents.pb.h>
#include <shardrun/v1/control.pb.h>

#include "proto/agent_types.h"

namespace shardrun::protocol {
namespace {

using google::protobuf::FieldDescriptor;

void fill(Message& message, int& next);

/// Gives the field a value that no other has, or one more item.
void fill(Message& message, const FieldDescriptor* field, int& next) {
  const auto& access = *message.GetReflection();
  const int number = ++next;
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return fill(field->is_repeated() ? *access.AddMessage(&message, field)
                                       : *access.MutableMessage(&message, field),
                  next);
    case FieldDescriptor::CPPTYPE_BOOL:
      return detail::put(true, message, field);
    case FieldDescriptor::CPPTYPE_ENUM:
      return access.SetEnumValue(&message, field, 1);
    case FieldDescriptor::CPPTYPE_INT32:
      return detail::put(number, message, field);
    case FieldDescriptor::CPPTYPE_INT64:
      return detail::put(std::int64_t{number} << 32, message, field);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return detail::put(number + 0.1, message, field);
    default:
      return detail::put(std::to_string(number), message, field);
  }
}

void fill(Message& message, int& next) {
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const FieldDescriptor* field = message.GetDescriptor()->field(index);
    // It follows from other fields, and StepMetrics has no member for it.
    if (field->name() == "tokens_per_second") continue;
    fill(message, field, next);
    if (field->is_repeated()) fill(message, field, next);
  }
}

template <typename Plain, typename Generated>
void expect_round_trip(const Generated& message) {
  Generated back;
  encode(decode<Plain>(message), back);
  EXPECT_TRUE(google::protobuf::util::MessageDifferencer::Equals(message, back))
      << message.DebugString() << "came back as\n"
      << back.DebugString();
}

template <typename Plain, typename Generated>
void expect_same_fields() {
  Generated message;
  int next = 0;
  fill(message, next);
  expect_round_trip<Plain>(message);
}

TEST(Convert, EachTypeHasTheFieldsOfItsMessage) {
  expect_same_fields<Assignment, v1::WorkerOrder::Assignment>();
  expect_same_fields<Requests, v1::WorkerOrder::Requests>();
  expect_same_fields<JobStatus, v1::JobStatus>();
  expect_same_fields<Application, v1::AgentMessage::Join>();
  expect_same_fields<Exit, v1::AgentMessage::Exited>();
  expect_same_fields<Checked, v1::AgentMessage::Checked>();
  expect_same_fields<Check, v1::AgentOrder::Check>();
  expect_same_fields<Place, v1::AgentOrder::Spawn::Place>();
  expect_same_fields<Program, v1::Program>();
}

TEST(Convert, EachKindOfReportHasTheFieldsOfItsMessage) {
  ASSERT_EQ(v1::Report::descriptor()->field_count(), std::variant_size_v<Report>);
  for (int kind = 0, next = 0; kind < v1::Report::descriptor()->field_count(); ++kind) {
    v1::Report message;
    fill(message, v1::Report::descriptor()->field(kind), next);
    expect_round_trip<Report>(message);
  }
}

TEST(Convert, AnUnsetValueDiffersFromZero) {
  v1::JobStatus message;
  encode(JobStatus{.loss = 0.0}, message);
  const auto status = decode<JobStatus>(message);
  EXPECT_EQ(status.loss, 0.0);
  EXPECT_FALSE(status.checkpoint_step || status.straggler);
}

TEST(Convert, TextIsMadePrintableButAPathKeepsItsBytes) {
  v1::JobStatus message;
  encode(JobStatus{.faults = {{.cause = "a\033\xff"}}, .output_dir = "a\033\xff"}, message);
  EXPECT_EQ(message.faults(0).cause(), "a ?");
  EXPECT_EQ(message.output_dir(), "a\033\xff");
}

TEST(Convert, AMemberWithoutAFieldIsNamed) {
  v1::Position message;
  EXPECT_THAT([&] { encode(Note{}, message); },
              testing::ThrowsMessage<std::logic_error>(testing::HasSubstr("Position has no field line")));
}

}  // namespace
}  // namespace shardrun::protocol
