#pragma once

// The numbers of the fields of onnx.proto that are read or written.

namespace shardrun::onnx::schema {

namespace model {
enum { kGraph = 7, kOpset = 8, kFunction = 25 };
}
namespace opset {
enum { kDomain = 1, kVersion = 2 };
}
namespace function {
enum { kName = 1, kInput = 4, kOutput = 5, kNode = 7, kDomain = 10, kDefault = 11, kOverload = 13 };
}
namespace graph {
enum { kNode = 1, kInitializer = 5, kInput = 11, kOutput = 12, kValue = 13, kSparse = 15, kMetadata = 16 };
}
namespace node {
enum { kInput = 1, kOutput, kName, kOperator, kAttribute, kDomain = 7, kOverload, kMetadata };
}
namespace attribute {
enum { kName = 1, kFloat, kInt, kString, kTensor, kGraph, kFloats, kInts, kStrings, kType = 20, kReference };
/// Values of kType.
enum { kIntType = 2, kIntsType = 7 };
}  // namespace attribute
namespace tensor {
enum { kShape = 1, kType, kFloats = 4, kInt32s, kInt64s = 7, kName, kRaw, kDoubles };
enum { kExternal = 13, kLocation };
}  // namespace tensor
namespace value {
enum { kName = 1, kType };
}
namespace type {
enum { kTensor = 1 };
}
namespace tensor_type {
enum { kElement = 1, kShape };
}
namespace shape {
enum { kDimension = 1 };
}
namespace dimension {
enum { kSize = 1, kName };
}
namespace entry {
enum { kKey = 1, kValue };
}

/// A skeleton's weights have these keys of external data, in place of a location.
inline constexpr const char* kParameterKey = "shardrun.parameter";
inline constexpr const char* kTransposedKey = "shardrun.transposed";

}  // namespace shardrun::onnx::schema
