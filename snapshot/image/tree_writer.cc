#include "snapshot/image/tree_writer.h"

#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <map>
#include <vector>

#include "base/error.h"

namespace forkd::image {
namespace {

// The kernel's MAXSYMLINKS.
constexpr int max_symlinks_in_path = 40;
// No deeper folder can be named in one path. This also bounds the recursion here.
constexpr size_t max_folder_depth = PATH_MAX / 2;

// Puts a path's components on a stack, with the first on top.
void push_components(std::vector<std::string_view>& stack, std::string_view path) {
  while (!path.empty()) {
    const size_t slash = path.rfind('/');
    const auto name = path.substr(slash + 1);
    if (name.size() > NAME_MAX) fail(ErrorCode::invalid_argument, "a name has more than ", NAME_MAX, " bytes");
    if (!name.empty() && name != ".") stack.push_back(name);
    path = path.substr(0, slash == std::string_view::npos ? 0 : slash);
  }
}

}  // namespace

struct TreeWriter::Node {
  Ext4Image::Inode inode = 0;
  uint32_t type = 0;
  uint32_t layer = 0;  // The last that added this name, or anything below it.
  std::string symlink;
  std::unique_ptr<Folder> folder;
};

struct TreeWriter::Folder {
  Ext4Image::Inode inode = Ext4Image::root;
  Folder* parent = this;
  size_t depth = 0;
  Attributes attributes{.mode = S_IFDIR | 0755};
  std::map<std::string, Node, std::less<>> children;
};

// A name in a folder. With no name it is the folder itself, and with no folder the path leads nowhere.
struct TreeWriter::Place {
  Folder* folder = nullptr;
  std::string name;

  Node* node() const {
    if (folder == nullptr) return nullptr;
    const auto found = folder->children.find(name);
    return found == folder->children.end() ? nullptr : &found->second;
  }
};

TreeWriter::TreeWriter(uint64_t disk_bytes)
    : disk_bytes_(disk_bytes), image_(disk_bytes), root_(std::make_unique<Folder>()) {}

TreeWriter::~TreeWriter() = default;

void TreeWriter::add(const Entry& entry) {
  try {
    place(entry);
  } catch (const Error& error) {
    fail(error.code(), "cannot add ", printable(entry.path), " to the image: ", error.what());
  }
}

void TreeWriter::remove(std::string_view path) {
  const Place where = locate(path, Missing::give_up);
  if (where.folder != nullptr) erase(*where.folder, where.name);
}

void TreeWriter::make_folders(std::string_view path) {
  try {
    locate_folder(path, Missing::make);
  } catch (const Error& error) {
    fail(error.code(), "cannot make the folder ", printable(path), " in the image: ", error.what());
  }
}

void TreeWriter::hide_lower(std::string_view path) {
  const Place where = locate(path, Missing::give_up);
  const Node* node = where.node();
  if (node == nullptr) return;
  if (node->layer != layer_) {
    erase(*where.folder, where.name);
  } else if (node->folder) {
    erase_lower(*node->folder);
  }
}

void TreeWriter::hide_lower_contents(std::string_view folder) {
  if (Folder* found = locate_folder(folder, Missing::give_up)) erase_lower(*found);
}

Fd TreeWriter::finish() && {
  // e2fsck insists on this folder.
  add({.path = "lost+found", .attributes = {.mode = S_IFDIR | 0700}});
  write(*root_);
  return std::move(image_).finish();
}

TreeWriter::Place TreeWriter::locate(std::string_view path, Missing missing) {
  std::vector<std::string_view> rest;
  push_components(rest, path);
  Folder* folder = root_.get();
  int symlinks = 0;
  while (!rest.empty()) {
    const std::string_view name = rest.back();
    rest.pop_back();
    if (name == "..") {
      folder = folder->parent;
      continue;
    }
    if (rest.empty()) return {folder, std::string(name)};

    auto found = folder->children.find(name);
    if (found == folder->children.end()) {
      if (missing == Missing::give_up) return {};
      found = folder->children.emplace(name, make_folder(*folder)).first;
    }
    Node& node = found->second;
    if (node.folder) {
      if (missing == Missing::make) node.layer = layer_;
      folder = node.folder.get();
    } else if (node.type == S_IFLNK) {
      if (++symlinks > max_symlinks_in_path) fail(ErrorCode::invalid_argument, "its symbolic links form a loop");
      if (node.symlink.starts_with('/')) folder = root_.get();
      push_components(rest, node.symlink);
    } else if (missing == Missing::give_up) {
      return {};
    } else {
      fail(ErrorCode::invalid_argument, printable(name), " is not a folder");
    }
  }
  return {folder, ""};
}

// With a name after it, the path's last component is followed or made like any other.
TreeWriter::Folder* TreeWriter::locate_folder(std::string_view path, Missing missing) {
  return locate(cat(path, "/name"), missing).folder;
}

void TreeWriter::place(const Entry& entry) {
  const Place where = locate(entry.path, Missing::make);
  const bool is_folder = entry.hard_link.empty() && S_ISDIR(entry.attributes.mode);
  if (where.name.empty()) {
    if (!is_folder) fail(ErrorCode::invalid_argument, "only a folder can have this path");
    where.folder->attributes = entry.attributes;
    return;
  }
  if (Node* old = where.node(); is_folder && old != nullptr && old->folder) {
    old->folder->attributes = entry.attributes;
    old->layer = layer_;
    return;
  }

  Node node;
  // The link is counted first, because its target may be what it replaces.
  if (!entry.hard_link.empty()) node = make_hard_link(entry.hard_link);
  erase(*where.folder, where.name);
  if (is_folder) {
    node = make_folder(*where.folder);
    node.folder->attributes = entry.attributes;
  } else if (entry.hard_link.empty()) {
    node = {.inode = image_.add(entry), .type = entry.attributes.mode & S_IFMT, .symlink = entry.symlink};
  }
  node.layer = layer_;
  where.folder->children.emplace(where.name, std::move(node));
}

TreeWriter::Node TreeWriter::make_folder(Folder& parent) {
  if (parent.depth == max_folder_depth)
    fail(ErrorCode::invalid_argument, "its folders are nested more than ", max_folder_depth, " deep");
  auto folder = std::make_unique<Folder>();
  folder->inode = image_.reserve_folder();
  folder->parent = &parent;
  folder->depth = parent.depth + 1;
  return {.inode = folder->inode, .type = S_IFDIR, .folder = std::move(folder)};
}

TreeWriter::Node TreeWriter::make_hard_link(std::string_view target) {
  const Node* node = locate(target, Missing::give_up).node();
  if (node == nullptr || node->folder) {
    fail(ErrorCode::invalid_argument, "it is a hard link to ", printable(target), ", which is not a file in the image");
  }
  image_.add_link(node->inode);
  return {.inode = node->inode, .type = node->type, .symlink = node->symlink};
}

void TreeWriter::erase(Folder& folder, std::string_view name) {
  const auto found = folder.children.find(name);
  if (found == folder.children.end()) return;
  release(found->second);
  folder.children.erase(found);
}

void TreeWriter::erase_lower(Folder& folder) {
  for (auto child = folder.children.begin(); child != folder.children.end();) {
    const Node& node = child->second;
    if (node.layer != layer_) {
      release(node);
      child = folder.children.erase(child);
      continue;
    }
    if (node.folder) erase_lower(*node.folder);
    ++child;
  }
}

void TreeWriter::release(const Node& node) {
  if (!node.folder) {
    image_.drop_link(node.inode);
    return;
  }
  for (const auto& [name, child] : node.folder->children) release(child);
  image_.release_folder(node.inode);
}

void TreeWriter::write(const Folder& folder) {
  std::vector<Ext4Image::Name> names;
  names.reserve(folder.children.size());
  for (const auto& [name, node] : folder.children) names.push_back({name, node.inode, node.type});
  image_.write_folder(folder.inode, folder.parent->inode, folder.attributes, names);
  for (const auto& [name, node] : folder.children) {
    if (node.folder) write(*node.folder);
  }
}

}  // namespace forkd::image
