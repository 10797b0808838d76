! Makes each form of reduce-scatter and all-gather once, with 64 KiB on four ranks. The arguments
! are each rank's network namespace.
program segments
#ifdef USE_MPI_F08
  use mpi_f08
#else
  use mpi
#endif
  use iso_c_binding
  implicit none
  interface
    integer(c_int) function open_file(path, flags) bind(c, name='open')
      import
      character(kind=c_char) :: path(*)
      integer(c_int), value :: flags
    end function
    integer(c_int) function setns(descriptor, namespace_type) bind(c)
      import
      integer(c_int), value :: descriptor, namespace_type
    end function
  end interface
  integer, parameter :: n = 4096, counts(4) = n, places(4) = [0, n, 2 * n, 3 * n]
  integer :: rank, ierror, at, form
  integer, save, volatile :: whole(4 * n), part(n)
  character(100) :: path
#ifdef USE_MPI_F08
  type(MPI_Request) :: request
#else
  integer :: request
#endif

  call MPI_Init(ierror)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierror)
  call get_command_argument(1 + rank, path)
  if (setns(open_file(trim(path) // c_null_char, 0), 0) /= 0) error stop 'setns'

  whole = [(at, at = 1, 4 * n)]
  do form = 1, 4
    select case (form)
    case (1)
      call MPI_Reduce_scatter_block(whole, part, n, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, ierror)
      whole(rank * n + 1:rank * n + n) = part
      call MPI_Allgather(MPI_IN_PLACE, n, MPI_INTEGER, whole, n, MPI_INTEGER, MPI_COMM_WORLD, ierror)
    case (2)
      call MPI_Reduce_scatter(whole, part, counts, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, ierror)
      call MPI_Allgatherv(part, n, MPI_INTEGER, whole, counts, places, MPI_INTEGER, MPI_COMM_WORLD, ierror)
    case (3)
      call MPI_Ireduce_scatter_block(whole, part, n, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, request, ierror)
      call MPI_Wait(request, MPI_STATUS_IGNORE, ierror)
      call MPI_Iallgather(part, n, MPI_INTEGER, whole, n, MPI_INTEGER, MPI_COMM_WORLD, request, ierror)
      call MPI_Wait(request, MPI_STATUS_IGNORE, ierror)
    case (4)
      call MPI_Ireduce_scatter(whole, part, counts, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, request, ierror)
      call MPI_Wait(request, MPI_STATUS_IGNORE, ierror)
      call MPI_Iallgatherv(part, n, MPI_INTEGER, whole, counts, places, MPI_INTEGER, MPI_COMM_WORLD, request, ierror)
      call MPI_Wait(request, MPI_STATUS_IGNORE, ierror)
    end select
    if (any(whole /= [(4**form * at, at = 1, 4 * n)])) error stop 'a wrong result'
  end do
  call MPI_Finalize(ierror)
end program
