#pragma once

#include <memory>

#include <grpcpp/impl/service_type.h>

#include "launcher/api/journal.h"
#include "launcher/coordinator/served_job.h"
#include "launcher/security/credentials.h"

namespace shardrun::launcher {

/// The Job service of job.proto. `job` and `journal` must outlive it.
std::unique_ptr<grpc::Service> make_job_service(ServedJob& job, const Credentials& credentials,
                                                const Journal& journal);

}  // namespace shardrun::launcher
