/* A stand-in for a V4L2 driver, for LD_PRELOAD. /dev/video77 gives flat YUYV frames, as large as is
   asked. After ten, it stalls for ever if STALL is set, and is otherwise unplugged. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define BUFFERS 8
#define LAST(type, before) ({ va_list list; va_start(list, before); va_arg(list, type); })

static int camera = -1, frames;
static unsigned width = 64, height = 48;

int open64(const char *path, int flags, ...) {
    if (!strcmp(path, "/dev/video77")) return camera = memfd_create("camera", 0);
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    return real(path, flags, LAST(int, flags));
}

int open(const char *path, int flags, ...) { return open64(path, flags, LAST(int, flags)); }

static unsigned stride(void) { return (2 * width * height + 4095) / 4096 * 4096; }

static int fail(int code) { errno = code; return -1; }

int ioctl(int file, unsigned long request, ...) {
    void *data = LAST(void *, request);
    int (*real)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    if (file != camera) return real(file, request, data);
    struct v4l2_pix_format *format = &((struct v4l2_format *)data)->fmt.pix;
    struct v4l2_buffer *buffer = data;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)data)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_G_INPUT:
        *(int *)data = 0;
        return 0;
    case VIDIOC_S_FMT:
        width = format->width, height = format->height; /* and on */
    case VIDIOC_G_FMT:
        format->width = width, format->height = height;
        format->pixelformat = V4L2_PIX_FMT_YUYV, format->field = V4L2_FIELD_NONE;
        return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)data)->parm.capture.timeperframe = (struct v4l2_fract){1, 30};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)data)->count = BUFFERS;
        for (unsigned at = 0; at < BUFFERS * stride(); at += 4) pwrite(camera, "\x78\x5a\x78\xb4", 4, at);
        return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = 2 * width * height, buffer->m.offset = buffer->index * stride();
        return 0;
    case VIDIOC_DQBUF:
        while (frames == 10 && getenv("STALL")) pause();
        if (frames == 10) return fail(ENODEV);
        usleep(30000);
        buffer->index = frames++ % BUFFERS, buffer->bytesused = 2 * width * height;
        buffer->timestamp.tv_usec = 30000 * frames;
        return 0;
    case VIDIOC_ENUMINPUT: case VIDIOC_S_INPUT: case VIDIOC_S_PARM:
    case VIDIOC_QBUF: case VIDIOC_STREAMON: case VIDIOC_STREAMOFF:
        return 0;
    default:
        return fail(EINVAL);
    }
}
