// The client's side of the stand-in MPS. `mps_control.py` describes the protocol.

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>

#include "driver.h"

static int server = -1;

static int dial(const char* name) {
    const char* folder = getenv("CUDA_MPS_PIPE_DIRECTORY");
    sockaddr_un address{AF_UNIX, {}};
    const int length = snprintf(address.sun_path, sizeof address.sun_path, "%s/%s", folder ? folder : "", name);
    const int line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (folder && length < (int)sizeof address.sun_path && connect(line, (sockaddr*)&address, sizeof address) == 0)
        return line;
    close(line);
    return -1;
}

static void say(int line, const std::string& message) { send(line, message.data(), message.size(), MSG_NOSIGNAL); }

static CUresult hear(int line, int flags, CUresult if_closed) {
    char code[16] = {};
    ssize_t length;
    while ((length = recv(line, code, sizeof code - 1, flags)) < 0 && errno == EINTR) continue;
    return length > 0 ? (CUresult)atoi(code) : length < 0 && errno == EAGAIN ? CUDA_SUCCESS : if_closed;
}

CUresult mps_connect() {
    const int daemon = dial("control");
    if (daemon < 0) return CUDA_SUCCESS;
    say(daemon, "client");
    const CUresult started = hear(daemon, 0, CUDA_ERROR_MPS_CONNECTION_FAILED);
    close(daemon);
    TRY(started);
    const int line = dial("server");
    const CUresult accepted = hear(line, 0, CUDA_ERROR_MPS_CONNECTION_FAILED);
    if (accepted != CUDA_SUCCESS) close(line);
    server = accepted == CUDA_SUCCESS ? line : -1;
    return accepted;
}

bool is_mps_client() { return server >= 0; }

CUresult mps_news() { return is_mps_client() ? hear(server, MSG_DONTWAIT, CUDA_ERROR_MPS_RPC_FAILURE) : CUDA_SUCCESS; }

void mps_report(CUresult fault) {
    if (is_mps_client()) say(server, std::to_string(fault));
}
