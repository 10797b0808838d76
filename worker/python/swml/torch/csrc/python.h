// What the back end needs of the interpreter: swml's exception classes, Ctrl-C and the GIL.
#pragma once

#include <c10/util/python_stub.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <stdexcept>
#include <string>
#include <utility>

// These are of Python's stable ABI. Declaring them spares users the interpreter's headers.
extern "C" {
int Py_IsInitialized();
int PyGILState_Check();
int PyGILState_Ensure();
void PyGILState_Release(int state);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* thread);
PyObject* PyImport_ImportModule(const char* name);
PyObject* PyObject_GetAttrString(PyObject* object, const char* name);
PyObject* PyObject_CallFunction(PyObject* function, const char* format, ...);
long PyLong_AsLong(PyObject* number);
void Py_DecRef(PyObject* object);
void PyErr_SetString(PyObject* type, const char* text);
void PyErr_SetNone(PyObject* type);
void PyErr_Clear();
void PyErr_SetInterrupt();
int PyOS_InterruptOccurred();
}

// PyTorch's bindings catch pybind11's class of this name, and let it choose the Python exception.
namespace pybind11 {
class builtin_exception : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
    virtual void set_error() const = 0;
};
} // namespace pybind11

namespace swml::python {

class Gil {
public:
    Gil() = default;
    Gil(const Gil&) = delete;
    ~Gil() { PyGILState_Release(state_); }

private:
    int state_ = PyGILState_Ensure();
};

// A thread that waits must not hold the GIL, since callbacks and the freeing of tensors need it.
class WithoutGil {
public:
    WithoutGil() = default;
    WithoutGil(const WithoutGil&) = delete;
    // A thread that outlives the interpreter is unwound from here.
    ~WithoutGil() noexcept(false) {
        if (thread_) PyEval_RestoreThread(thread_);
    }

private:
    void* thread_ = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
};

// Returns a borrowed reference, which the module keeps alive. It needs the GIL.
inline PyObject* global(const char* module_name, const char* name) {
    PyObject* module = PyImport_ImportModule(module_name);
    PyObject* value = module ? PyObject_GetAttrString(module, name) : nullptr;
    Py_DecRef(value);
    Py_DecRef(module);
    return value;
}

// It reaches Python as the exception `name` of `module`.
class Exception : public pybind11::builtin_exception {
public:
    Exception(const char* module, const char* name, const std::string& text)
        : builtin_exception(text), module_(module), name_(name) {}

    void set_error() const override {
        if (PyObject* type = global(module_, name_)) PyErr_SetString(type, what());
    }

private:
    const char* module_;
    const char* name_;
};

class KeyboardInterrupt : public pybind11::builtin_exception {
public:
    KeyboardInterrupt() : builtin_exception("Ctrl-C has ended the wait for a collective call") {}

    void set_error() const override { PyErr_SetNone(global("builtins", "KeyboardInterrupt")); }
};

// After Ctrl-C or an exception, calls have this long to end by themselves, as they would on Gloo. A
// program that then saves its state and stops can still use its group.
constexpr std::chrono::seconds GRACE(3);

// Returns true once a Ctrl-C that is to raise KeyboardInterrupt has been pending for the grace
// period. A wait asks ten times a second. If it ends sooner, Python raises the exception itself.
//
// It runs no handler. The program's own wait until the call has ended, as they do on Gloo, so that
// none sees half a sum.
inline bool take_interrupt() {
    if (gettid() != getpid() || !Py_IsInitialized()) return false;
    const Gil gil;
    // An import may run Python code, and with it handlers, but the functions of `_signal` do not.
    static PyObject* const get_handler = global("_signal", "getsignal");
    static PyObject* const default_handler = global("_signal", "default_int_handler");
    PyObject* handler = PyObject_CallFunction(get_handler, "i", SIGINT);
    Py_DecRef(handler);
    if (handler != default_handler || !PyOS_InterruptOccurred()) return false;

    static std::chrono::steady_clock::time_point first_seen, last_seen;
    const auto now = std::chrono::steady_clock::now();
    if (now - std::exchange(last_seen, now) > GRACE) first_seen = now;
    if (now - first_seen >= GRACE) return true;
    PyErr_SetInterrupt();
    return false;
}

// Why the program closes a group. The numbers are those of `swml._closing.Occasion`.
enum class Occasion { ordinary, failure, interrupt };

inline Occasion occasion() {
    if (!Py_IsInitialized()) return Occasion::ordinary;
    const Gil gil;
    PyObject* function = global("swml._closing", "occasion");
    PyObject* answer = function ? PyObject_CallFunction(function, nullptr) : nullptr;
    if (!answer) {
        // Only a signal handler's exception gets here.
        PyErr_Clear();
        PyErr_SetInterrupt();
        return Occasion::interrupt;
    }
    const auto occasion = static_cast<Occasion>(PyLong_AsLong(answer));
    Py_DecRef(answer);
    return occasion;
}

} // namespace swml::python
