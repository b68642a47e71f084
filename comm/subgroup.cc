#include "comm/group.h"

namespace eagerpipe {
namespace {

class Subgroup final : public Group {
 public:
  Subgroup(Group& group, const Members& members) : group_(group), members_(members) {}

  int rank() const override { return members_.IndexOf(group_.rank()); }
  int size() const override { return members_.count; }

  std::unique_ptr<Request> Send(int peer, int tag, std::span<const std::byte> data) override {
    return group_.Send(members_.RankAt(peer), tag, data);
  }
  std::unique_ptr<Request> Receive(int peer, int tag, std::span<std::byte> data) override {
    return group_.Receive(members_.RankAt(peer), tag, data);
  }

 private:
  Group& group_;
  Members members_;
};

}  // namespace

std::unique_ptr<Group> CreateSubgroup(Group& group, const Members& members) {
  return std::make_unique<Subgroup>(group, members);
}

}  // namespace eagerpipe
