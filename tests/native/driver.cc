// Runs kernels on buffers of their exact size, so that the address sanitizer sees any access beyond one.
// Each call on stdin is a list of operands and a list of results: a count, and each one's size and bytes.
#include <cstdio>

#include "kernels.h"

static int64_t number() {
  int64_t value;
  return fread(&value, sizeof value, 1, stdin) ? value : 0;
}

static std::vector<std::vector<char>> buffers(std::vector<void*>& addresses) {
  std::vector<std::vector<char>> all(number());
  for (auto& buffer : all) {
    buffer.resize(number());
    if (!fread(buffer.data(), buffer.size(), 1, stdin)) abort();
    addresses.push_back(buffer.data());
  }
  return all;
}

int main() {
  for (int call = 0;; ++call) {
    std::vector<void*> in, out;
    auto operands = buffers(in), results = buffers(out);
    if (operands.empty()) return 0;
    std::vector<std::thread> helpers;
    auto schedule = [&](std::function<void()> task) { helpers.emplace_back(task); };
    // A new thread has no scratch from earlier calls, which could hide an access beyond this one's.
    std::thread([&] { qjax::run(in.data(), out.data(), {1 + call % 3, schedule}); }).join();
    for (auto& helper : helpers) helper.join();
    for (auto& result : results) fwrite(result.data(), 1, result.size(), stdout);
  }
}
