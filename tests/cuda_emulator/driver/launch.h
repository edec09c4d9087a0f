// What the driver and a translated kernel know of each other. This is C, since the translations are.
#pragma once

typedef struct {
    unsigned grid[3], block[3];
    unsigned shared_bytes;  // static and dynamic together
    void **arguments;
    int backwards;  // whether blocks and threads run from last to first
    void (*fault)(int status, const char *why);  // does not return
} Launch;

// A translation exports one for each kernel, as kernel_<name>.
typedef struct {
    void (*run)(const Launch *);
    unsigned static_shared_bytes;
    unsigned parameter_count;
    const unsigned *parameter_bytes;
} Kernel;
