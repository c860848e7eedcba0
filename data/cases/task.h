#pragma once

namespace ortrain::data {

// What a model's channels stand for: classes that exclude each other, independent labels, or plain values.
enum class Task { classes, labels, values };

}  // namespace ortrain::data
