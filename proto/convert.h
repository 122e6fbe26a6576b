#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <ranges>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

#include <boost/pfr/core.hpp>
#include <boost/pfr/core_name.hpp>
#include <google/protobuf/message.h>

#include "proto/names.h"

// Converts between the plain types of this folder and the generated messages, so that nothing else needs
// protobuf. Each member of a struct goes to the message's field of the same name:
//
//   std::optional         an `optional` field, or a message
//   std::vector, std::map a `repeated` field, a `map`
//   std::variant          a message whose fields are one `oneof`, in the order of the alternatives
//   an enumeration        an enum with the same numbers
//   std::string, a path   `bytes` as they are, or a `string`, which is made printable() first
//
// So a new member needs only its field. tests/api/convert_test.cpp finds one that has none.

namespace shardrun::protocol {

using Message = google::protobuf::Message;

template <typename Plain>
void encode(const Plain& plain, Message& message);
template <typename Plain>
Plain decode(const Message& message);

namespace detail {

using Field = const google::protobuf::FieldDescriptor*;

template <typename T>
concept Text = std::same_as<T, std::string> || std::same_as<T, std::filesystem::path>;
template <typename T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;
template <typename T>
concept Variant = requires { std::variant_size<T>::value; };
template <typename T>
concept Map = requires { typename T::mapped_type; };

/// How protobuf's reflection presents one entry of a map.
template <typename Map>
struct MapEntry {
  typename Map::key_type key;
  typename Map::mapped_type value;
};

inline Field field_named(std::string_view name, const Message& message) {
  if (const Field field = message.GetDescriptor()->FindFieldByName(name)) return field;
  throw std::logic_error(std::string(message.GetTypeName()) + " has no field " + std::string(name));
}

/// Sets the field, or adds to it if it is repeated. Of scalars, only int32 and text may be repeated.
template <typename T>
void put(const T& value, Message& message, Field field) {
  const auto& access = *message.GetReflection();
  const bool add = field->is_repeated();
  if constexpr (std::same_as<T, bool>) {
    access.SetBool(&message, field, value);
  } else if constexpr (std::same_as<T, int>) {
    add ? access.AddInt32(&message, field, value) : access.SetInt32(&message, field, value);
  } else if constexpr (std::same_as<T, std::int64_t>) {
    access.SetInt64(&message, field, value);
  } else if constexpr (std::same_as<T, double>) {
    access.SetDouble(&message, field, value);
  } else if constexpr (std::is_enum_v<T>) {
    access.SetEnumValue(&message, field, static_cast<int>(value));
  } else if constexpr (Text<T>) {
    std::string text = value;
    if (field->type() == google::protobuf::FieldDescriptor::TYPE_STRING) text = printable(text);
    add ? access.AddString(&message, field, text) : access.SetString(&message, field, text);
  } else if constexpr (Optional<T>) {
    if (value) put(*value, message, field);
  } else if constexpr (Map<T>) {
    for (const auto& [key, mapped] : value) put(MapEntry<T>{key, mapped}, message, field);
  } else if constexpr (std::ranges::range<T>) {
    for (const auto& item : value) put(item, message, field);
  } else {
    encode(value, add ? *access.AddMessage(&message, field) : *access.MutableMessage(&message, field));
  }
}

/// The field's value, or with `index` one item of a repeated field.
template <typename T>
T get(const Message& message, Field field, std::optional<int> index = {}) {
  const auto& access = *message.GetReflection();
  if constexpr (std::same_as<T, bool>) {
    return access.GetBool(message, field);
  } else if constexpr (std::same_as<T, int>) {
    return index ? access.GetRepeatedInt32(message, field, *index) : access.GetInt32(message, field);
  } else if constexpr (std::same_as<T, std::int64_t>) {
    return access.GetInt64(message, field);
  } else if constexpr (std::same_as<T, double>) {
    return access.GetDouble(message, field);
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(access.GetEnumValue(message, field));
  } else if constexpr (Text<T>) {
    return index ? access.GetRepeatedString(message, field, *index) : access.GetString(message, field);
  } else if constexpr (Optional<T>) {
    return access.HasField(message, field) ? T(get<typename T::value_type>(message, field)) : std::nullopt;
  } else if constexpr (std::ranges::range<T>) {
    T items;
    for (int item = 0; item < access.FieldSize(message, field); ++item) {
      if constexpr (Map<T>) {
        auto [key, value] = get<MapEntry<T>>(message, field, item);
        items.emplace(std::move(key), std::move(value));
      } else {
        items.push_back(get<typename T::value_type>(message, field, item));
      }
    }
    return items;
  } else {
    return decode<T>(index ? access.GetRepeatedMessage(message, field, *index)
                           : access.GetMessage(message, field));
  }
}

/// The alternative whose field is set. If none is, the last one, with default values.
template <typename T, std::size_t kIndex = 0>
T get_alternative(const Message& message) {
  const Field field = message.GetDescriptor()->field(kIndex);
  if constexpr (kIndex + 1 < std::variant_size_v<T>) {
    if (!message.GetReflection()->HasField(message, field)) return get_alternative<T, kIndex + 1>(message);
  }
  return get<std::variant_alternative_t<kIndex, T>>(message, field);
}

}  // namespace detail

template <typename Plain>
void encode(const Plain& plain, Message& message) {
  if constexpr (detail::Variant<Plain>) {
    const detail::Field field = message.GetDescriptor()->field(static_cast<int>(plain.index()));
    std::visit([&](const auto& alternative) { detail::put(alternative, message, field); }, plain);
  } else {
    boost::pfr::for_each_field_with_name(plain, [&](std::string_view name, const auto& member) {
      detail::put(member, message, detail::field_named(name, message));
    });
  }
}

template <typename Plain>
Plain decode(const Message& message) {
  if constexpr (detail::Variant<Plain>) {
    return detail::get_alternative<Plain>(message);
  } else {
    Plain plain;
    boost::pfr::for_each_field_with_name(plain, [&]<typename T>(std::string_view name, T& member) {
      member = detail::get<T>(message, detail::field_named(name, message));
    });
    return plain;
  }
}

}  // namespace shardrun::protocol
