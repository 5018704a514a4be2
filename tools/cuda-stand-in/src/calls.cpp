// The frame of every call, and the controls that tests use. README.md lists the settings.
#include "stand_in.h"

#include <pthread.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <sstream>

namespace stand_in {

std::mutex lock;
Settings settings;
std::mt19937_64 generator;
CUresult fault = CUDA_SUCCESS;
bool initialised, forked;

namespace {

struct Injection {
    Damage damage = Damage::none; // with no damage, the call itself fails
    long after = 0, times = -1, error = CUDA_ERROR_UNKNOWN;
};

// State is never destroyed, since other libraries call CUDA from their own destructors.
auto &counts = *new std::map<std::string, uint64_t, std::less<>>;
auto &injections = *new std::map<std::string, Injection, std::less<>>;
auto &violations = *new std::string;
thread_local Damage current_damage;

std::string_view without_version(std::string_view name) { return name.substr(0, name.find("_v")); }

void inject(std::string_view name) {
    current_damage = Damage::none;
    auto found = injections.find(name);
    if (found == injections.end())
        return;
    Injection &injection = found->second;
    if (injection.after-- > 0 || injection.times == 0)
        return;
    injection.times--;
    current_damage = injection.damage;
    require(injection.damage != Damage::none, CUresult(injection.error));
}

// The value has the form NAME[:AFTER[:TIMES[:ERROR]]].
void add_injection(Damage damage, const std::string &value) {
    Injection injection{damage};
    char name[64] = "";
    sscanf(value.c_str(), "%63[^:]:%ld:%ld:%ld", name, &injection.after, &injection.times,
           &injection.error);
    injections[std::string(without_version(name))] = injection;
}

bool apply_setting(const std::string &key, const std::string &value) {
    uint64_t number = strtoull(value.c_str(), nullptr, 10);
    if (key == "seed")
        generator.seed(settings.seed = number);
    else if (key == "devices")
        settings.devices = number;
    else if (key == "memory_mib")
        settings.memory_bytes = number << 20;
    else if (key == "page_table_mib")
        settings.page_table_bytes = number << 20;
    else if (key == "driver_version")
        settings.driver_version = number;
    else if (key == "host_pointers")
        settings.host_pointers = number;
    else if (key == "move_bytes")
        settings.move_bytes = number;
    else if (key == "hold")
        settings.hold = number;
    else if (key == "fail")
        add_injection(Damage::none, value);
    else if (key == "corrupt")
        add_injection(Damage::corrupt, value);
    else if (key == "fault")
        add_injection(Damage::fault, value);
    else
        return false;
    return true;
}

bool configure(const char *text) {
    std::istringstream words(text ? text : "");
    for (std::string word; words >> word;) {
        size_t equals = word.find('=');
        if (equals == word.npos || !apply_setting(word.substr(0, equals), word.substr(equals + 1)))
            return false;
    }
    return true;
}

void reset() {
    settings = {};
    generator.seed(0);
    injections.clear();
    fault = CUDA_SUCCESS;
    if (!configure(getenv("CUDA_STAND_IN"))) {
        fprintf(stderr, "error: CUDA_STAND_IN has an unknown setting: %s\n",
                getenv("CUDA_STAND_IN"));
        exit(2);
    }
}

const bool loaded = [] {
    reset();
    auto in_child = [] {
        forked = initialised;
        lock.unlock();
    };
    return pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, in_child) == 0;
}();

} // namespace

CUresult call(std::string_view name, const std::function<void()> &body) {
    std::lock_guard guard(lock);
    name = without_version(name);
    count(name, 1);
    try {
        require(!forked && (initialised || name == "cuInit"), CUDA_ERROR_NOT_INITIALIZED);
        // A thread can still switch its context and its capture mode after a fault.
        require(!fault || name.starts_with("cuCtxP") || name.starts_with("cuThread"), fault);
        inject(name);
        body();
        return CUDA_SUCCESS;
    } catch (CUresult error) {
        return error;
    }
}

void count(std::string_view name, uint64_t amount) {
    auto found = counts.find(name);
    (found != counts.end() ? found->second : counts[std::string(name)]) += amount;
}

Damage damage() { return current_damage; }

void violation(const std::string &what) {
    fprintf(stderr, "CUDA stand-in: %s\n", what.c_str());
    violations += what + '\n';
}

std::string hex(uintptr_t address) {
    char text[20];
    snprintf(text, sizeof text, "%#lx", address);
    return text;
}

} // namespace stand_in

using namespace stand_in;

extern "C" {

bool stand_in_configure(const char *text) {
    std::lock_guard guard(lock);
    wake_device();
    return configure(text);
}

void stand_in_reset() {
    std::lock_guard guard(lock);
    wake_device();
    reset();
}

// One line for each kind of call. The text lasts until this thread asks again.
const char *stand_in_counts() {
    thread_local std::string text;
    std::lock_guard guard(lock);
    text.clear();
    for (auto &[name, number] : counts)
        text += name + ' ' + std::to_string(number) + '\n';
    return text.c_str();
}

// One line for each violation since the last time. The text lasts until this thread asks again.
const char *stand_in_take_violations() {
    thread_local std::string text;
    std::lock_guard guard(lock);
    text.clear();
    text.swap(violations);
    return text.c_str();
}

int stand_in_missing(const char *what) {
    std::lock_guard guard(lock);
    violation(std::string(what) + " is not implemented");
    return CUDA_ERROR_NOT_SUPPORTED;
}
}
