#pragma once

#include <map>
#include <string>
#include <string_view>

#include "proto/command.pb.h"

// Expands variables in the values of others, as a Dockerfile's ENV does. docs/recipes.md lists the forms.
namespace forkd::builder {

using VariableValues = std::map<std::string, std::string, std::less<>>;
// Throws if the text is malformed, whatever the values are.
std::string expand_value(std::string_view text, const VariableValues& values);

using Variables = google::protobuf::RepeatedPtrField<std::string>;
// KEY=VALUE words for `added`. Each value is expanded with those of `inherited` and of the words before it.
Variables expand_variables(const Variables& added, const Variables& inherited);

}  // namespace forkd::builder
