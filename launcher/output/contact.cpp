#include "launcher/output/contact.h"

#include <array>
#include <fstream>
#include <utility>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/system/this_host.h"
#include "runtime/base/error.h"
#include "runtime/base/files.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHostFile = "host";

struct Part {
  const char* file;
  std::string Contact::* content;
  unsigned mode;
};

constexpr std::array kParts = {Part{"address", &Contact::address, 0666}, Part{"token", &Contact::token, 0600},
                               Part{"read-token", &Contact::read_token, 0600},
                               Part{"certificate.pem", &Contact::certificate, 0666},
                               Part{kHostFile, &Contact::host, 0666}};

void remove_parts(const fs::path& folder) {
  std::error_code ignored;
  for (const Part& part : kParts) fs::remove(folder / part.file, ignored);
}

/// Each file is new, so it cannot keep the mode of one that a killed job left.
void write_parts(const fs::path& folder, Contact contact) {
  contact.host = host_name();
  remove_parts(folder);
  for (const Part& part : kParts) {
    std::string text = contact.*part.content;
    if (text.empty()) continue;
    if (!text.ends_with('\n')) text += '\n';
    File(folder / part.file, O_WRONLY | O_CREAT | O_EXCL, part.mode)
        .write_at(0, std::as_bytes(std::span(text)));
  }
}

/// Not TMPDIR or XDG_RUNTIME_DIR: those differ between a batch job and its owner's shell.
fs::path registry() { return fmt::format("/tmp/shardrun-{}", ::geteuid()); }

/// Another user could have made a folder of that name first, in order to read or plant links.
bool registry_is_ours() {
  struct stat status{};
  return ::lstat(registry().c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == ::geteuid() && (status.st_mode & 077) == 0;
}

std::string port_of(const std::string& address) { return address.substr(address.rfind(':') + 1); }

}  // namespace

PublishedContact::PublishedContact(fs::path file, const Contact& contact) : file_(std::move(file)) {
  try {
    write_parts(file_.parent_path(), contact);
    write_file_atomically(file_, fmt::format("{}\n{}\n", contact.address, contact.token), 0600);
  } catch (const Error&) {
    remove_parts(file_.parent_path());
    throw;
  }
  ::mkdir(registry().c_str(), 0700);
  if (!registry_is_ours()) return;
  // The link is a convenience, so a job goes on without it.
  std::error_code ignored;
  link_ = registry() / port_of(contact.address);
  fs::remove(link_, ignored);
  fs::create_symlink(fs::absolute(file_), link_, ignored);
}

PublishedContact::~PublishedContact() {
  std::error_code ignored;
  if (fs::read_symlink(link_, ignored) == fs::absolute(file_, ignored)) fs::remove(link_, ignored);
  if (abandoned_) return;
  fs::remove(file_, ignored);
  remove_parts(file_.parent_path());
}

std::optional<Contact> read_contact(const fs::path& file) {
  Contact contact;
  if (!(std::ifstream(file) >> contact.address >> contact.token)) return std::nullopt;
  std::ifstream(file.parent_path() / kHostFile) >> contact.host;
  return contact;
}

std::optional<Contact> find_local_contact(const std::string& address) {
  if (!registry_is_ours()) return std::nullopt;
  const std::optional<Contact> contact = read_contact(registry() / port_of(address));
  // A killed job leaves its link, and its folder may have gone to a job on another port.
  return contact && port_of(contact->address) == port_of(address) ? contact : std::nullopt;
}

}  // namespace shardrun::launcher
