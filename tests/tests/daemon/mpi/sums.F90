! Sums through the binding that a macro chooses, and prints how many bytes it has sent.
! With mpif.h, all calls in a file must have buffers of one type and rank.
program sums
#if defined(USE_MPI_F08)
  use mpi_f08
#elif defined(USE_MPI)
  use mpi
#endif
  implicit none
#ifdef MPIF_H
  include 'mpif.h'
#endif
  integer, parameter :: n = 50000
  integer :: rank, ierror, at, round
  integer, save :: own(n)
  integer, save, volatile :: total(n)
#ifdef USE_MPI_F08
  type(MPI_Request) :: request
#else
  integer :: request
#endif
#ifndef MPIF_H
  double precision, save :: doubles(n)
#endif

  call MPI_Init(ierror)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierror)
  own = [(at * (rank + 1), at = 1, n)]
  total = own
  ierror = -1
  call MPI_Allreduce(MPI_IN_PLACE, total, n, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, ierror)
  if (ierror /= MPI_SUCCESS .or. any(total /= [(3 * at, at = 1, n)])) error stop 'in place'
  total = own
  call MPI_Allreduce(MPI_IN_PLACE, total, n, MPI_INTEGER, MPI_PROD, MPI_COMM_WORLD, ierror)
  if (total(5) /= 50) error stop 'by the MPI library'
  print *, 4 * n

  do round = 1, 3
    total = own
    call MPI_Iallreduce(MPI_IN_PLACE, total, n, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, request, ierror)
    call MPI_Wait(request, MPI_STATUS_IGNORE, ierror)
    if (ierror /= MPI_SUCCESS .or. any(total /= [(3 * at, at = 1, n)])) error stop 'nonblocking'
    print *, 4 * n
  end do

#ifndef MPIF_H
  call MPI_Allreduce(dble(own), doubles, n, MPI_DOUBLE_PRECISION, MPI_MAX, MPI_COMM_WORLD, ierror)
  if (any(nint(doubles) /= [(2 * at, at = 1, n)])) error stop 'separate buffers'
  print *, 8 * n
#endif
#ifdef USE_MPI_F08
  call MPI_Allreduce(own, total, n, MPI_INTEGER, MPI_MIN, MPI_COMM_WORLD)
  if (total(n) /= n) error stop 'without ierror'
  call MPI_Finalize()
#else
  call MPI_Finalize(ierror)
#endif
end program
