#pragma once

#include <string>

#include "runtime/data/layout.h"

/// Recognises the rows that go through a chat template.
namespace shardrun::data {

/// Fills in the layout if the rows are chats: a column of messages, "prompt" and "completion" with messages,
/// or Alpaca's "instruction" and "output". Throws InputError.
bool find_chat_columns(const Record& first, const Request& request, Layout& layout);

/// The first row decides the layout, so a flaw in it can make a file of chats look like plain text. This
/// refuses a later row that shows as much.
void check_plain_text(const Record& record, const Layout& layout);

/// Whether a chat's prompt is left out of the loss.
bool masks_prompt(const Layout& layout, const config::DataConfig& config);

/// One line on what a chat is made of, and what is learnt of it.
std::string describe_chat(const Layout& layout, const config::DataConfig& config);

/// The column of a usual name that holds messages. Empty if there is none.
std::string column_of_messages(const Record& first);

/// Whether it holds a list of messages, or that list as text.
bool has_messages(const Cell* cell);

}  // namespace shardrun::data
